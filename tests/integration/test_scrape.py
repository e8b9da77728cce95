import random
import re
import threading
import time
from itertools import cycle
from pathlib import Path

import pytest
import requests
import trustme
from prometheus_client.parser import text_string_to_metric_families

from latbench.result.run import TargetResult
from latbench.server_metrics import scrape as scraping
from latbench.server_metrics.analysis import run_figures
from latbench.server_metrics.scrape import Scraper
from latbench.server_metrics.series import signals
from support.exporter import exporter
from support.simulator import scrape, simulator

CAPTURES = Path(__file__).parents[1] / "captures"
IDLE = "vllm:num_requests_running 0\nvllm:request_success_total 0\n"


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    monkeypatch.setattr(scraping, "TIMEOUT_S", 60)


def body(capture):
    return capture.read_bytes().partition(b"\r\n\r\n")[2]


def around(scraper, pods, load=lambda: None):
    scraper.scrape(pods)
    started = time.time()
    load()
    target = TargetResult(name="t", started=started, ended=time.time())
    scraper.scrape(pods)
    return run_figures(target, scraper.series, "Scrape")


def between(*bodies, **options):
    scraper, answers = Scraper(**options), cycle(bodies)
    with exporter(lambda _: next(answers)) as url:
        return scraper, around(scraper, {"pod": url})


@pytest.mark.parametrize("server", ["v0.32.0-cpu-model", "v0.36.0-python-stub", "v0.36.0-rust-stub"])
def test_recorded_vllm_scrapes_give_the_counts_that_were_sent(server):
    bodies = (body(CAPTURES / server / f"metrics_{name}.response") for name in ("0_fresh", "1_after_8_ok"))
    scraper, found = between(*bodies)
    assert (found.requests, found.prompt_tokens, found.output_tokens, found.preemptions) == (8, 320, 128, 0)
    assert found.e2e_ms == pytest.approx(found.ttft_ms + 15 * found.itl_ms, rel=0.05)
    assert found.decode_ms == pytest.approx(15 * found.itl_ms, rel=0.001)
    assert (scraper.busy(), scraper.cache_config["enable_prefix_caching"]) == (0, "True")


@pytest.mark.parametrize("capture", sorted(CAPTURES.glob("v*/metrics_*.response")), ids=lambda path: path.stem)
def test_every_recorded_scrape_reads_as_prometheus_clients_own_parser_reads_it(capture):
    families = text_string_to_metric_families(body(capture).decode())
    expected = signals((sample.name, sample.value) for family in families for sample in family.samples)
    sample = between(body(capture))[0].series.pods["pod"].samples[0]
    assert len(expected) >= 20
    assert {signal: sample.get(signal) for signal in expected} == expected


@pytest.mark.parametrize("flags", [["--old-metric-names"], ["--draft-tokens", 3, "--acceptance", 1]])
def test_figures_equal_a_live_servers_counters_under_old_and_new_names(flags):
    request = {"prompt": "word " * 100, "max_tokens": 9}
    with simulator("--slowdown", 0.1, *flags) as url:

        def load():
            for _ in range(4):
                requests.post(f"{url}/v1/completions", json=request, timeout=60).raise_for_status()

        found, own = around(Scraper(), {"pod": f"{url}/v1/?key=1"}, load), scrape(url)
    assert (found.requests, found.prompt_tokens, found.output_tokens) == (4, 400, 36)
    assert found.ttft_ms == pytest.approx(1000 * own["time_to_first_token_seconds_sum"] / 4)
    assert found.prefix_cache_hit_rate == 3 * 96 / 400
    assert found.itl_ms > 0
    assert found.speculation_acceptance_rate == (
        own.get("spec_decode_num_accepted_tokens_total")
        and pytest.approx(own["spec_decode_num_accepted_tokens_total"] / own["spec_decode_num_draft_tokens_total"])
    )


def test_llama_cpp_gives_tokens_and_queue_but_no_request_counts():
    text = "llamacpp:tokens_predicted_total {}\nllamacpp:tokens_predicted_seconds_total {}\n"
    text += "llamacpp:requests_processing 4\nllamacpp:requests_deferred 2\n"
    scraper, found = between(text.format(10, 1), text.format(110, 3))
    assert (found.output_tokens, found.decode_per_token_ms, found.replicas[0].share) == (100, 20, 1)
    assert found.requests is found.itl_ms is None
    assert scraper.busy() == 6


def test_label_values_and_exemplars_are_never_read_as_samples():
    line = 'vllm:request_success_total{{model_name="a}} 99 \\" \\\\",x="\u2028"}} {} 1700000000 # {{id="1"}} 77\n'
    assert between(line.format(1), line.format(3))[1].requests == 2


@pytest.mark.parametrize(("status", "asked"), [(401, 1), (403, 1), (404, 1), (302, 1), (501, 1), (429, 2), (503, 2)])
def test_an_address_that_refuses_is_not_asked_again_and_no_redirect_is_followed(status, asked):
    paths = []
    with exporter(lambda request: paths.append(request.path) or (status, "")) as url:
        found = around(Scraper(), {"pod": url})
    assert paths == ["/metrics"] * asked
    assert found.stored() == {"missing": f"pod: /metrics answered HTTP {status}"}


@pytest.mark.parametrize(
    "bodies",
    [
        ("vllm:request_success_total 9\n", "vllm:request_success_total 4\n"),
        (IDLE + "process_start_time_seconds 100\n", IDLE + "process_start_time_seconds 200\n"),
    ],
)
def test_a_url_that_answers_for_several_replicas_gives_no_figures_and_names_the_cure(bodies):
    scraper, found = between(*bodies, behind_balancer=True)
    assert "podSelector" in found.missing
    assert (found.requests, scraper.busy(), scraper.latest.pods) == (None, None, {})


def test_a_balancer_is_asked_on_a_new_connection_each_time():
    ports = set()
    with exporter(lambda request: ports.add(request.client_address) or IDLE) as url:
        around(Scraper(behind_balancer=True), {"url": url})
    assert len(ports) == 2


def test_a_pod_that_does_not_answer_is_named_in_the_latest_scrape():
    assert between(IDLE, (503, ""))[0].latest.unread == "pod: /metrics answered HTTP 503"


@pytest.mark.parametrize(
    "restart",
    [[(404, ""), IDLE], [IDLE + "process_start_time_seconds 1e12\n"]],
    ids=["after a failed scrape", "with a start time since the last scrape"],
)
def test_a_lone_server_s_restart_is_not_taken_for_another_replica(restart):
    scraper, answers = Scraper(behind_balancer=True), iter(["vllm:request_success_total 9\n", *restart])
    with exporter(lambda _: next(answers)) as url:
        for _ in range(1 + len(restart)):
            scraper.scrape({"url": url})
    assert (scraper.latest.unread, scraper.latest.pods["url"].restarts) == (None, 1)


@pytest.mark.parametrize(
    "names",
    [
        "sglang:num_requests_total sglang:generation_tokens_total sglang:num_running_reqs sglang:num_queue_reqs",
        "tgi_request_success tgi_request_generated_tokens_sum tgi_batch_current_size tgi_queue_size",
    ],
    ids=["SGLang", "TGI"],
)
def test_servers_whose_counters_appear_with_their_first_request_give_counts_and_queues(names):
    finished, tokens, running, waiting = names.split()
    scraper, found = between(f"{running} 0\n", f"{finished} 8\n{tokens} 80\n{running} 4\n{waiting} 2\n")
    assert (found.requests, found.output_tokens, scraper.busy()) == (8, 80, 6)


def test_tls_is_verified_against_the_given_authority_and_name(tmp_path):
    authority, ca_file = trustme.CA(), str(tmp_path / "ca.pem")
    authority.cert_pem.write_to_path(ca_file)
    with exporter(lambda _: IDLE, authority.issue_cert("llm.example")) as url:
        assert around(Scraper(ca_file, server_name="llm.example"), {"pod": url}).requests == 0
        assert "SSLError" in around(Scraper(ca_file), {"pod": url}).missing
        assert "SSLError" in around(Scraper(server_name="llm.example"), {"pod": url}).missing


@pytest.mark.parametrize("piece", [b"x" * 1000, b"vllm:request_success_total 1\n" * 100], ids=["line", "lines"])
def test_an_endless_body_is_given_up(piece):
    def flood(request):
        request.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        while True:
            request.wfile.write(piece)

    with exporter(flood) as url:
        assert "longer than 4 MiB" in around(Scraper(), {"pod": url}).missing


def test_a_pod_that_drips_its_headers_holds_up_no_scrape(monkeypatch):
    monkeypatch.setattr(scraping, "TIMEOUT_S", 0.2)
    done = threading.Event()

    def drip(request):
        request.wfile.write(b"HTTP/1.1 200 OK\r\nX: ")
        while not done.wait(0.01):
            request.wfile.write(b"x")

    with exporter(drip) as url:
        found = around(Scraper(), {"pod": url})
        done.set()
    assert re.search("in time|Timeout", found.missing)


def test_a_scrape_that_is_interrupted_does_not_cost_the_next_one_its_sample(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    scraper = Scraper()
    with exporter(lambda _: IDLE) as url:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(threading.Thread, "start", interrupt)
            scraper.scrape({"pod": url})
        assert around(scraper, {"pod": url}).requests == 0


def test_no_damage_to_a_body_makes_the_scraper_or_the_analysis_fail():
    lines = body(CAPTURES / "v0.36.0-rust-stub/metrics_1_after_8_ok.response").split(b"\n")
    lines = [line for line in lines if b"_bucket" not in line and not line.startswith(b"#")]
    draw, tails = random.Random(1), [b" NaN", b" -Inf", b" 1e308", b" 1e-320", b"\xff", b'{"\\', b" 0", b"}" * 999]

    def damaged(_):
        cuts = ((line, line.rpartition(b" ")[0], line[: draw.randrange(99)]) for line in lines)
        return b"\n".join(draw.choice(cut) + draw.choice([b"", *tails]) for cut in cuts)

    with exporter(damaged) as url:
        for _ in range(20):
            assert (around(Scraper(), {"pod": url}).requests or 0) >= 0


def test_recorded_sglang_scrapes_give_the_counts_that_were_sent():
    folder = CAPTURES / "sglang-1.0.1-cpu-model"
    scraper, found = between(*(body(folder / f"metrics_{name}.response") for name in ("0_fresh", "1_after_4_ok")))
    assert (found.requests, found.prompt_tokens, found.output_tokens, scraper.busy()) == (4, 80, 16, 0)
    assert found.decode_ms == pytest.approx(3 * found.itl_ms)
    assert found.e2e_ms == pytest.approx(found.ttft_ms + found.decode_ms, rel=0.001)
    assert 0 < found.queue_ms + found.prefill_ms < found.ttft_ms
