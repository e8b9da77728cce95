"""Everything before the load: finds each fault that can be found early, and records the set-up."""

import time

import numpy as np
from msgspec.structs import replace

from latbench.analysis.group_run import tally
from latbench.analysis.records import RECORD, pack
from latbench.driver import RunConfig
from latbench.errors import CannotMeasure
from latbench.plan.commands import CheckConnectivity
from latbench.plan.input_data import check_replay_rate, long_prompt_tokens, prepare, read_file, usual_output_tokens
from latbench.plan.planner import Planner
from latbench.plan.request_classes import classes_in
from latbench.protocol.config import ClientConfig
from latbench.protocol.discovery import Discovery
from latbench.protocol.keys import redact
from latbench.result.run import Setup, TargetResult, Totals
from latbench.runner.connectivity import blocked_hop
from latbench.runner.preflight import Preflight
from latbench.runner.target_monitor import TargetMonitor
from latbench.runner.worker_pool import WorkerPool


def prepare_run(
    assignment: RunConfig, client_config: ClientConfig, monitor: TargetMonitor, result: TargetResult
) -> Planner:
    spec, target, setup = assignment.spec, assignment.target_spec, result.setup
    monitor.progress.step = "Preflight"
    file = read_file(spec, assignment.data_file)
    client_config.urls = monitor.now.urls or client_config.urls  # pods may have come and gone during a download
    if blocked := blocked_hop(_reach(client_config, monitor), "the coordinator"):
        raise blocked
    discovery = Discovery(client_config)
    discovery.look()
    preflight = Preflight(client_config, discovery, spec.load.min_timeout_s, usual_output_tokens(spec))
    model = _identify(assignment, discovery, preflight, setup)
    input_data = prepare(spec, file, setup.max_model_len, lambda turns: discovery.count_tokens(model, turns))
    del file  # a trace can take hundreds of megabytes
    result.problems, setup.data_digest = input_data.problems, input_data.digest
    planner = Planner(spec, input_data, model, target.extra_body or {}, preflight.calibration, discovery.contexts.get)
    stages = planner.stages()
    if assignment.most_rate and spec.load.replay:
        check_replay_rate(spec, stages[0], assignment.most_rate)

    monitor.scrape()
    setup.cache_config = {
        label: redact(client_config, text) for label, text in monitor.scraper.cache_config.items()
    } or None
    result.started = time.time()
    try:
        for stage in stages if stages else [None]:
            for template in planner.templates(stage):
                preflight.check_long_prompt(template.body, long_prompt_tokens(template, input_data))
    finally:
        result.totals = Totals(preflight=tally(np.frombuffer(pack(preflight.sent_requests).records, RECORD)))
    result.problems += preflight.problems()
    _describe(setup, preflight)
    return planner


def _reach(client_config: ClientConfig, monitor: TargetMonitor) -> CheckConnectivity:
    urls = monitor.now.urls or client_config.urls
    return CheckConnectivity(
        replace(client_config, urls=urls), [url for url in monitor.now.pods.values() if url not in urls]
    )


def check_workers(worker_pool: WorkerPool, client_config: ClientConfig, monitor: TargetMonitor) -> None:
    """Workers have other labels and nodes than the coordinator. Their failures would be blamed on the server."""
    worker_pool.order(_reach(client_config, monitor))
    waiting = set(range(worker_pool.size))
    while waiting:
        if (report := worker_pool.receive(0.1)) and report[1]:
            waiting.discard(report[0])
            for _, reason, _, message in report[1].errors:
                raise CannotMeasure(reason, message)
        worker_pool.raise_if_lost()


def _identify(assignment: RunConfig, discovery: Discovery, preflight: Preflight, setup: Setup) -> str:
    """Notes what the server is, and returns the model of the requests that name none."""
    setup.server, setup.server_version = discovery.server, discovery.version
    setup.simulated = discovery.server == "simulator"
    wanted = {shape.model: shape.model or assignment.target_spec.model for shape in classes_in(assignment.spec, None)}
    models = {own: discovery.choose_model(name) or "" for own, name in wanted.items()}
    if not all(models.values()):
        raise preflight.explain_silence()
    setup.model = model = models.get(None) or next(iter(models.values()))
    setup.max_model_len = min(filter(None, map(discovery.contexts.get, models.values())), default=None)
    return model


def _describe(setup: Setup, preflight: Preflight) -> None:
    replies = [sent_request.reply for sent_request in preflight.sent_requests if sent_request.reply.finish_reason]
    setup.first_request_ms = (replies[0].now_ns - replies[0].start_ns) / 1e6
    setup.connect_ms = min(reply.connect_ns - reply.tls_ns for reply in replies) / 1e6
    setup.tls_ms = min(reply.tls_ns for reply in replies) / 1e6 or None
    setup.round_trip_ms = min(reply.round_trip_us for reply in replies) / 1e3 or None
    setup.request_fields = sorted(
        {name for calibration in preflight.fits.values() for name in (*calibration.fields, calibration.limit_field)}
    )
    setup.token_counts = "Usage" if any(reply.usage for reply in replies) else "Events"
