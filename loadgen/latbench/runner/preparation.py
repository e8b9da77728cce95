"""Does everything that comes before the load: checks the target and the input, and records the set-up."""

import time

import numpy as np
from msgspec.structs import replace

from latbench.analysis.group_run import tally
from latbench.analysis.records import RECORD, pack
from latbench.driver import Replies, RunConfig, Step
from latbench.errors import CannotMeasure
from latbench.plan.commands import CheckConnectivity
from latbench.plan.input_data import check_replay_rate, long_prompt_tokens, prepare, read_file, usual_output_tokens
from latbench.plan.planner import Planner
from latbench.plan.recorded import check_caps
from latbench.plan.request_classes import classes_in
from latbench.protocol.config import ClientConfig
from latbench.protocol.discovery import Discovery
from latbench.protocol.keys import redact
from latbench.reasons import FaultReason
from latbench.result.run import Setup, TargetResult, Totals
from latbench.runner.connectivity import connectivity_fault
from latbench.runner.greedy_replies import greedy_replies
from latbench.runner.payload_checks import PayloadChecks
from latbench.runner.preflight import Preflight
from latbench.runner.target_monitor import TargetMonitor
from latbench.runner.worker_pool import WorkerPool


def prepare_run(
    run_config: RunConfig, client_config: ClientConfig, monitor: TargetMonitor, result: TargetResult
) -> tuple[Planner, Replies | None]:
    """The replies are those that the tuner compares, where this run confirms a candidate."""
    spec, target, setup = run_config.spec, run_config.target_spec, result.setup
    monitor.progress.step = Step.PREFLIGHT
    file = read_file(spec, run_config.data_file, keep=True)
    client_config.urls = (
        monitor.target_state.urls or client_config.urls
    )  # pods may have come and gone during a download
    if blocked := connectivity_fault(_connectivity_check(client_config, monitor), "the coordinator"):
        raise blocked
    discovery = Discovery(client_config)
    discovery.discover()
    preflight = Preflight(client_config, discovery, spec.load.min_timeout_s, usual_output_tokens(spec))
    _record_engine(setup, discovery)
    model = _choose_models(run_config, discovery, preflight, setup)
    input_data = prepare(spec, file, setup.max_model_len, lambda turns: discovery.count_tokens(model, turns))
    del file  # a trace can take hundreds of megabytes
    result.problems = input_data.problems
    setup.data_digest = input_data.digest
    planner = Planner(
        spec, input_data, model, target.extra_body or {}, preflight.calibration, discovery.context_tokens.get
    )
    stages = planner.stages()
    if run_config.max_rate and spec.load.replay:
        check_replay_rate(spec, stages[0], run_config.max_rate)
    if input_data.recording:
        check_caps(spec, input_data.recording, run_config.max_rate, run_config.max_concurrency)

    monitor.scrape()
    cache_config = {label: redact(client_config, text) for label, text in monitor.scraper.cache_config.items()}
    setup.cache_config = cache_config or None
    result.started = time.time()
    payload_checks = PayloadChecks(preflight, input_data, discovery.context_tokens)
    try:
        for stage in stages if stages else [None]:  # a search has no stages yet
            for template in planner.templates(stage):
                preflight.check_long_prompt(template.body, long_prompt_tokens(template, input_data))
                payload_checks.check(template)
        is_confirmation = run_config.trial and run_config.trial.kind == "Confirmation"
        replies = greedy_replies(preflight, planner) if is_confirmation and not spec.workload.is_pooling else None
    finally:
        records = np.frombuffer(pack(preflight.sent_requests).records, RECORD)
        result.totals = Totals(preflight=tally(records))
    result.problems += preflight.problems()
    _record_preflight(setup, preflight)
    return planner, replies


def _connectivity_check(client_config: ClientConfig, monitor: TargetMonitor) -> CheckConnectivity:
    urls = monitor.target_state.urls or client_config.urls
    pod_urls = [url for url in monitor.target_state.pods.values() if url not in urls]
    return CheckConnectivity(replace(client_config, urls=urls), pod_urls)


def check_workers(worker_pool: WorkerPool, client_config: ClientConfig, monitor: TargetMonitor) -> None:
    """Checks that each worker can connect. Its labels and node differ from the coordinator's, so its network may."""
    worker_pool.broadcast(_connectivity_check(client_config, monitor))
    waiting = set(range(worker_pool.size))
    while waiting:
        worker, batch = worker_pool.receive(0.1) or (None, None)
        if batch:
            waiting.discard(worker)
            for _, reason, _, message in batch.errors:
                raise CannotMeasure(FaultReason(reason), message)
        worker_pool.raise_if_lost()


def _record_engine(setup: Setup, discovery: Discovery) -> None:
    setup.server = discovery.engine.name if discovery.engine else None
    setup.server_version = discovery.version
    setup.simulated = bool(discovery.engine and discovery.engine.is_simulated)


def _choose_models(run_config: RunConfig, discovery: Discovery, preflight: Preflight, setup: Setup) -> str:
    """Checks the model of each class of request. Records and returns the model for the classes that name none."""
    class_models = dict.fromkeys(request_class.model for request_class in classes_in(run_config.spec, None))
    chosen: dict[str | None, str] = {}
    for class_model in class_models:
        chosen[class_model] = discovery.choose_model(class_model or run_config.target_spec.model) or ""
    if not all(chosen.values()):
        raise preflight.missing_model_error()
    default_model = chosen.get(None) or next(iter(chosen.values()))
    contexts = [discovery.context_tokens.get(model) for model in chosen.values()]
    setup.model = default_model
    setup.max_model_len = min((tokens for tokens in contexts if tokens), default=None)
    return default_model


def _record_preflight(setup: Setup, preflight: Preflight) -> None:
    replies = [sent_request.reply for sent_request in preflight.sent_requests if sent_request.reply.finish_reason]
    setup.first_request_ms = (replies[0].now_ns - replies[0].start_ns) / 1e6
    setup.connect_ms = min(reply.connect_ns - reply.tls_ns for reply in replies) / 1e6
    setup.tls_ms = min(reply.tls_ns for reply in replies) / 1e6 or None
    setup.round_trip_ms = min(reply.round_trip_us for reply in replies) / 1e3 or None
    setup.request_fields = sorted(
        {
            name
            for calibration in preflight.calibrations.values()
            for name in (*calibration.fields, calibration.limit_field)
        }
    )
    setup.token_counts = "Usage" if any(reply.usage for reply in replies) else "Events"
