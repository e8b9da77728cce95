"""What a notice says, its form for Slack, and what is said of a webhook that does not take it."""

import html
import logging
import ssl
import threading
from datetime import UTC, datetime

import pytest
import trustme
from hypothesis import example, given, settings
from hypothesis import strategies as st

from latbench.manifest.reader import parse_spec
from latbench.regression.history import History, RunRecord, StageMetrics
from latbench_operator.notices import webhook as webhook_module
from latbench_operator.notices.findings import findings_of, kind_of, recovered_from, title_of
from latbench_operator.notices.notice import Notice
from latbench_operator.notices.report_link import report_url
from latbench_operator.notices.slack import slack_message
from latbench_operator.notices.webhook import post, retry_after_s
from latbench_operator.settings import NoticeSettings
from support import reports
from support.nightly import SPEC, Schedule
from support.webhook import SECRET, Webhook, accept, channel

MARKUP = ["<!channel>", "<@U1>", "<#C1>", "<https://a.test|b>", "@here", "[a](b)", "www.a.test", "&", "𠀀", " ", "\n"]
TEXTS = st.lists(st.sampled_from(MARKUP), min_size=1, max_size=12).map("".join)


def length(text):
    return len(text.encode("utf-16-le")) // 2


@settings(derandomize=True, max_examples=40, deadline=None)
@given(TEXTS, st.sampled_from([1, 1000]))
@example("&", 1000)
@example("𠀀<", 1000)
def test_whatever_a_user_or_server_wrote_stays_text_within_slacks_limits(words, repeats):
    text = words * repeats
    notice = Notice(title=f"a/b {text}", findings=[text] * 9, details=[f"c {text}"] * 3, report_url="https://r.test/a")
    message = slack_message(notice)
    objects = [block.get("text") or block["elements"][0] for block in message["blocks"]]
    link = "<https://r.test/a|Open the report>"
    assert [each["text"] for each in objects if each["type"] != "plain_text"] == [link]
    assert length(objects[0]["text"]) <= 150 and len(objects) <= 50 and length(message["text"]) <= 4000
    assert all(0 < length(each["text"].strip()) <= 3000 for each in objects)
    prose = message["text"].removesuffix(link)
    for shown in (prose, *(each["text"] for each in objects if each["type"] == "plain_text")):
        assert html.escape(html.unescape(shown), quote=False) == shown
    assert not any(markup in prose for markup in ("@here", "://", "](", "www."))


@pytest.mark.parametrize(
    ("location", "url"),
    [
        ("s3://b/x/run/1", "https://s3.console.aws.amazon.com/s3/object/b?prefix=x/run/1/report.html"),
        ("gs://b/day=1/run/1", "https://storage.cloud.google.com/b/day%3D1/run/1/report.html"),
        ("s3://own/run/1", "https://own.test/run/1/report.html"),
        ("s3://own/team/run/1", "https://team.test/run/1/report.html"),
        ("s3://own2/run/1", "https://s3.console.aws.amazon.com/s3/object/own2?prefix=run/1/report.html"),
        ("results:/run/1", "https://llm.files.test/run/1/report.html"),
        ("unserved:/run/1", None),
    ],
)
def test_the_link_leads_to_the_site_that_serves_the_archive_or_else_to_its_cloud(location, url):
    sites = {"s3://own": "https://own.test/", "s3://own/team/": "https://team.test"}
    assert report_url(location, "llm", sites | {"results:/": "https://NAMESPACE.files.test"}) == url


def regressed():
    return Schedule(12).run(ttft=225, setup={"image": "vllm/vllm-openai:v0.36.0"})


@pytest.mark.parametrize(
    ("make", "kind", "words"),
    [
        (regressed, "Regression", "p50 TTFT +25% (133 to 167 ms) on h100/steady, and 2 more figures; image v0.35.0 to"),
        (reports.unreachable, "Error", "pool-a: the server refused the connection"),
        (lambda: reports.run(rates=(25,)), "Failure", "Add replicas"),
        (reports.searched_pools, "Comparison", "is the cheapest that meets the objectives"),
        (reports.run, None, ""),
        (lambda: reports.run(targets=2, cancelled=True), None, ""),
    ],
)
def test_a_notice_gives_the_finding_and_its_likely_cause(make, kind, words):
    result = make()
    assert kind_of(result.verdict, result, has_recovered=False) == kind
    assert words in "\n".join(findings_of(result.verdict, result, None))


def test_a_pass_that_is_due_to_a_new_baseline_is_not_called_a_recovery():
    schedule = Schedule()
    *_, result = [schedule.run(ttft=ttft) for ttft in (100, 180, 180, 180, 180)]
    ended = recovered_from(schedule.history, schedule.history.runs[-1], parse_spec(SPEC))
    assert title_of("Recovery", result.verdict) == "passes again, with a new baseline"
    assert "were all worse than the one run" in findings_of(result.verdict, result, ended)[-1]


def record(day, letter):
    """Passed, Regressed, Accepted, Failed, Error or Cancelled."""
    phase = {"P": "Passed", "E": "Error", "C": "Cancelled"}.get(letter, "Failed")
    regressed = ["ttft.p95"] * (letter in "RA")
    metrics = StageMetrics(target="h100", stage="steady", comparison_key={}, values={}, regressed=regressed)
    fields = {"phase": phase, "reason": "r", "accepted": letter == "A", "stages": [metrics] * (letter not in "EC")}
    return RunRecord(name=str(day), finished_at=datetime(2027, 1, day + 1, tzinfo=UTC), **fields)


@pytest.mark.parametrize(
    ("nights", "ended"),
    [
        ("P", None),
        ("PP", None),
        ("PRP", "1"),
        ("PREP", "1"),
        ("PRPP", None),
        ("PAP", None),
        ("PRE", None),
        ("PEP", "1"),
        ("PFCP", "1"),
        ("PCP", None),
    ],
)
def test_a_recovery_is_the_first_pass_after_a_run_that_did_not_pass_and_was_not_accepted(nights, ended):
    runs = [record(*night) for night in enumerate(nights)]
    for history in (runs, runs[:-1]):
        found = recovered_from(History(runs=history), runs[-1], parse_spec(SPEC))
        assert (found and found.name) == ended


@pytest.mark.parametrize(
    ("header", "seconds"),
    [
        ("30", 30),
        ("Fri, 01 Jan 2027 00:02:00 GMT", 120),
        ("Thu, 01 Jan 2026 00:00:00 GMT", 0),
        ("9" * 400, 3600),
        ("", 0),
        ("-1", 0),
        ("nan", 0),
        ("soon", 0),
        ("Fri, 01 Jan 2027 00:02:00", 0),
    ],
)
def test_retry_after_is_seconds_or_a_date_and_at_most_an_hour(header, seconds):
    assert retry_after_s(header, datetime(2027, 1, 1, tzinfo=UTC)) == seconds


def send(folder, **fields):
    notices = NoticeSettings.model_validate({"channels": [channel("team")], "folder": str(folder), **fields})
    return post(notices, notices.channels[0], {"text": "hello"}, "key")


def test_no_redirect_is_followed_and_no_failure_shows_the_url(tmp_path, caplog, monkeypatch):
    caplog.set_level(logging.DEBUG)
    file = tmp_path / "channels/team"
    with Webhook(tmp_path, "team") as webhook:
        causes = []
        for answer in (
            (307, {"Location": f"{webhook.url}/elsewhere"}, ""),
            (404, {}, "no_service"),
            (500, {}, f"cannot POST /{SECRET}"),
            (200, {f"bad header {SECRET}": "\0"}, ""),
        ):
            webhook.answer = lambda _, answer=answer: answer
            causes.append(send(tmp_path).cause)
        assert [post.path for post in webhook.posts] == [f"/{SECRET}/team"] * 4
        for url in (f"hooks/{SECRET}", f"http://[/{SECRET}", f"url: {webhook.url}", webhook.url.replace("p:", "ps:")):
            file.write_text(url)
            causes.append(send(tmp_path).cause)
        file.write_text(f"\ufeff{webhook.url}\r\n")
        webhook.answer = accept
        assert send(tmp_path) is None
        released = threading.Event()
        webhook.answer = lambda message: released.wait() and accept(message)
        monkeypatch.setattr(webhook_module, "TIMEOUT_S", 0.05)
        causes.append(send(tmp_path).cause)
        released.set()
    assert "never followed" in causes[0] and "did not answer" in causes[-1]
    assert causes[1] == "the webhook answered HTTP 404 (no_service); put a working URL in the key team of Secret slack"
    assert "canary" not in str(causes) + caplog.text


def test_a_webhook_with_a_private_ca_is_trusted_only_once_that_is_given(tmp_path):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    with Webhook(tmp_path, "team", tls=tls):
        assert "notices.caConfigMap" in send(tmp_path).cause
        authority.cert_pem.write_to_path(tmp_path / "ca.crt")
        assert send(tmp_path) is None


def test_a_proxy_gets_the_request_for_the_webhook(tmp_path):
    with Webhook(tmp_path) as proxy, Webhook(tmp_path, "team") as webhook:
        assert send(tmp_path, proxy=f"http://127.0.0.1:{proxy.server_port}") is None
    assert ([post.path for post in proxy.posts], webhook.posts) == ([f"{webhook.url}/team"], [])
