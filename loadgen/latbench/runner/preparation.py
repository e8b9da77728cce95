"""Everything before the load: finds each fault that can be found early, and records the set-up."""

import time

import numpy as np
from msgspec.structs import replace

from latbench.analysis.group_run import tally
from latbench.analysis.records import RECORD, pack
from latbench.driver import Assignment
from latbench.errors import CannotMeasure
from latbench.plan.commands import Reach
from latbench.plan.input_data import check_replay_rate, long_prompt_tokens, prepare, read_file, usual_output_tokens
from latbench.plan.planner import Planner
from latbench.plan.request_classes import classes_in
from latbench.plan.requests import plain_text
from latbench.protocol.config import Route
from latbench.protocol.discovery import Discovery
from latbench.protocol.keys import redact
from latbench.result.run import Setup, TargetResult, Totals
from latbench.runner.connectivity import blocked_hop
from latbench.runner.preflight import Preflight
from latbench.runner.target_monitor import Watch
from latbench.runner.worker_pool import Fleet


def prepare_run(assignment: Assignment, route: Route, watch: Watch, result: TargetResult) -> Planner:
    spec, target, setup = assignment.spec, assignment.target_spec, result.setup
    watch.progress.step = "Preflight"
    file = read_file(spec, assignment.data_file)
    route.urls = watch.now.urls or route.urls  # pods may have come and gone during a download
    if blocked := blocked_hop(_reach(route, watch), "the coordinator"):
        raise blocked
    discovery = Discovery(route)
    discovery.look()
    preflight = Preflight(route, discovery, spec.load.min_timeout_s, usual_output_tokens(spec))
    model = _identify(assignment, discovery, preflight, setup)
    material = prepare(
        spec, file, setup.max_model_len, lambda turns: discovery.count_tokens(model, turns, plain_text(turns))
    )
    del file  # a trace can take hundreds of megabytes
    result.problems, setup.data_digest = material.problems, material.digest
    planner = Planner(spec, material, model, target.extra_body or {}, preflight.fit, discovery.contexts.get)
    stages = planner.stages()
    if assignment.most_rate and spec.load.replay:
        check_replay_rate(spec, stages[0], assignment.most_rate)

    watch.scrape()
    setup.cache_config = {label: redact(route, text) for label, text in watch.scraper.cache_config.items()} or None
    result.started = time.time()
    try:
        for stage in stages if stages else [None]:
            for mold in planner.molds(stage):
                preflight.check_long_prompt(mold.body, long_prompt_tokens(mold, material))
    finally:
        result.totals = Totals(preflight=tally(np.frombuffer(pack(preflight.flights).records, RECORD)))
    result.problems += preflight.problems()
    _describe(setup, preflight)
    return planner


def _reach(route: Route, watch: Watch) -> Reach:
    urls = watch.now.urls or route.urls
    return Reach(replace(route, urls=urls), [url for url in watch.now.pods.values() if url not in urls])


def check_workers(fleet: Fleet, route: Route, watch: Watch) -> None:
    """Workers have other labels and nodes than the coordinator. Their failures would be blamed on the server."""
    fleet.order(_reach(route, watch))
    waiting = set(range(fleet.size))
    while waiting:
        if (report := fleet.receive(0.1)) and report[1]:
            waiting.discard(report[0])
            for _, reason, _, message in report[1].errors:
                raise CannotMeasure(reason, message)
        fleet.raise_if_lost()


def _identify(assignment: Assignment, discovery: Discovery, preflight: Preflight, setup: Setup) -> str:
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
    replies = [flight.reply for flight in preflight.flights if flight.reply.finish_reason]
    setup.first_request_ms = (replies[0].now_ns - replies[0].start_ns) / 1e6
    setup.connect_ms = min(reply.connect_ns - reply.tls_ns for reply in replies) / 1e6
    setup.tls_ms = min(reply.tls_ns for reply in replies) / 1e6 or None
    setup.round_trip_ms = min(reply.round_trip_us for reply in replies) / 1e3 or None
    setup.request_fields = sorted({name for fit in preflight.fits.values() for name in (*fit.fields, fit.limit_field)})
    setup.token_counts = "Usage" if any(reply.usage for reply in replies) else "Events"
