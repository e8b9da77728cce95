import io
import json
import random
import sys

import pytest
import yaml

from latbench.errors import BadInput
from latbench.manifest.reader import parse_schedule, parse_spec, read_manifest

CLEAN = """\
apiVersion: latbench.dev/v1alpha1
kind: LatencyBenchmark
metadata:
  name: voice
  namespace: serving
spec:
  targets:
    - name: prod
      url: http://localhost:8000
  workload:
    promptTokens: 800
    extraBody: {stop: "é😀", temperature: 0.00001}
  load:
    stages:
      - {rate: 7, duration: 30s}
  objectives:
    - {metric: ttft, max: 300ms}
"""
SECRET = "apiVersion: v1\nkind: Secret\nmetadata: {name: llm}\nstringData: {since: 2024-01-02, at: 1:30}\n"
TARGETS = [{"name": "a", "url": "http://localhost"}]


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "b.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_manifest(tmp_path / "b.yaml")

    return read


def test_a_benchmark_is_read_with_its_name_and_document(read):
    [manifest] = read(CLEAN)
    assert (manifest.name, manifest.namespace, manifest.kind) == ("voice", "serving", "LatencyBenchmark")
    assert manifest.document == yaml.safe_load(CLEAN)
    assert manifest.spec.load.stages[0].rate == 7


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-16"),
        f"---\n# nothing\n---\n{CLEAN}...\n---\n",
        CLEAN.replace("800\n", "8e2\n"),
        CLEAN.replace("  load:\n", "  maxErrorRate:\n  load:\n"),
        CLEAN.replace("{rate: 7,", "{<<: {rate: 1}, rate: 7,"),
        json.dumps(yaml.safe_load(CLEAN), indent="\t", ensure_ascii=False),
        json.dumps(yaml.safe_load(CLEAN)),
        yaml.safe_dump({"apiVersion": "v1", "kind": "List", "items": [yaml.safe_load(CLEAN) | {"status": {"a": 1}}]}),
    ],
    ids=["windows", "utf-16", "empty-documents", "exponent", "null", "merge", "json-tabs", "json-escapes", "list"],
)
def test_other_ways_to_save_a_manifest_give_the_same_spec(read, content):
    assert [manifest.spec for manifest in read(content)] == [read(CLEAN)[0].spec]


def test_other_kinds_are_kept_in_order_as_kubectl_would_send_them(read):
    secret, benchmark = read(f"{SECRET}---\n{CLEAN}")
    assert (secret.kind, secret.name, secret.spec, benchmark.name) == ("Secret", "llm", None, "voice")
    assert secret.document["stringData"] == {"since": "2024-01-02", "at": "1:30"}


def test_a_schedule_yields_its_template(read):
    document = yaml.safe_load(CLEAN)
    document |= {"kind": "LatencyBenchmarkSchedule", "spec": {"schedule": "0 2 * * *", "template": document["spec"]}}
    assert read(json.dumps(document))[0].spec == read(CLEAN)[0].spec
    document["spec"]["template"]["run"] = 0
    with pytest.raises(BadInput, match=r"spec\.template\.run: found 0"):
        read(json.dumps(document))


def test_a_schedule_is_checked_beyond_its_template():
    with pytest.raises(BadInput, match=r"spec\.timezone: unknown field; did you mean timeZone"):
        parse_schedule({"schedule": "0 2 * * *", "timezone": "UTC", "template": {"targets": TARGETS}})


def test_a_dash_reads_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(CLEAN.encode())))
    assert read_manifest("-")[0].name == "voice"


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(BadInput, match=r"cannot read .*absent\.yaml: No such file"):
        read_manifest(tmp_path / "absent.yaml")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("promptT", "prompt_t", "line 11: spec.workload.prompt_tokens: unknown field; did you mean promptTokens?"),
        ("800\n", "0\n", "line 11: spec.workload.promptTokens: found 0; it must be greater than or equal to 1"),
        ("800\n", "{distribution: normal}\n", 'promptTokens.distribution: found "normal"; did you mean Normal?'),
        ("800\n", "{distribution: Normal, sddev: 1}\n", "promptTokens.sddev: unknown field; did you mean stddev?"),
        ("30s", "30", "line 15: spec.load.stages[0].duration: found 30; write a duration with its unit"),
        ("rate: 7", "rate: '7'", 'stages[0].rate: found "7"; write a number, without quotes'),
        ("rate: 7", "concurrency: yes", "concurrency: found true; write a whole number"),
        ("rate: 7", "rate: 7, concurrency: 1", "line 15: spec.load.stages[0]: set exactly one of"),
        ("rate: 7", "rate: .nan", "a value that JSON cannot"),
        ("metric: ttft", "zzz: 1", "objectives[0].zzz: unknown field; write one of metric, percentile, max"),
        ("metric: ttft, ", "", "line 17: spec.objectives[0].metric: missing"),
        ("    - {metric", "    {metric", "spec.objectives: found a mapping; write a list"),
        ("  load:\n", "  workload: {}\n  load:\n", "line 13: 'workload' is already set on line 10"),
        ("    stages:", "\tstages:", "indent with spaces, not a tab"),
        ("30s}", "30s", "from line 15"),
        ("v1alpha1", "v1", 'line 1: apiVersion: found "latbench.dev/v1"; write latbench.dev/v1alpha1'),
        ("Benchmark", "Benchmrk", 'line 2: kind: found "LatencyBenchmrk"; did you mean LatencyBenchmark?'),
        ("kind:", "Kind:", "line 1: a document needs apiVersion and kind"),
        ("  objectives:", "objectives:", "line 16: objectives: unknown field"),
        ("name: voice", "name: ../Voice", "line 4: metadata.name: found"),
        ("name: voice", "name: {{ .Release.Name }}", "line 4: a key must be text"),
        (CLEAN, SECRET, "no LatencyBenchmark in the file; found Secret"),
        (CLEAN, "", "found nothing"),
        (
            CLEAN[CLEAN.index("  workload") : CLEAN.index("  objectives")],
            "  workload: {dataset: {path: a}}\n  load: {replay: {trace: {path: b}}}\n",
            "remove workload.dataset",
        ),
        ("kind: ", "kind:\xa0", "replace the no-break spaces"),
        (CLEAN, f"{CLEAN}---\n{CLEAN}", "line 19: a second LatencyBenchmark named voice"),
    ],
    ids=lambda text: text[:24],
)
def test_a_mistake_is_named_with_its_line_and_cure(read, old, new, message):
    with pytest.raises(BadInput, match=r"b\.yaml, line") as error:
        read(CLEAN.replace(old, new))
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("#" * (3 * 2**20 + 1), "larger than 3 MiB"),
        ("[" * 1_000_000, "nested more than 64"),
        ("a0: &a0 1\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(100)), "nested more than 64"),
        ("a0: &a0 1\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(50)), "aliases expanded"),
        (f"a: &a {'x' * 2**20}\nb: [*a, *a, *a]", "line 2: more than"),
        ("a: &a [*a]", "names no earlier &anchor"),
        ("a: &a 1\n---\na: &a [*a]", "names no earlier &anchor"),
        (b"a: 1\nb: caf\xe9 au lait\n", "line 2: .*UTF-8"),
    ],
    ids=["size", "depth", "aliased-depth", "aliased-values", "aliased-size", "cycle", "later-cycle", "latin-1"],
)
def test_a_file_past_a_limit_is_refused(read, content, message):
    with pytest.raises(BadInput, match=message):
        read(content)


@pytest.mark.parametrize(
    "change", [{"apiKey": "sk-hush"}, {"apiKey": {"env": "sk-hush"}}, {"url": "https://me:hush@localhost"}]
)
def test_a_secret_in_the_wrong_place_stays_out_of_the_message(change):
    with pytest.raises(BadInput, match=r"^spec\.targets\[0\]") as error:
        parse_spec({"targets": [TARGETS[0] | change]})
    assert "hush" not in str(error.value)


def test_a_null_in_extra_body_is_kept():
    assert parse_spec({"targets": TARGETS, "workload": {"extraBody": {"a": None}}}).workload.extra_body == {"a": None}


def test_a_dumped_spec_parses_to_itself(read):
    spec = read(CLEAN)[0].spec
    assert parse_spec(spec.model_dump(mode="json")) == spec


def test_many_problems_are_cut_short():
    with pytest.raises(BadInput, match="and 80 more problems") as error:
        parse_spec({"targets": TARGETS} | {f"x{n}": 1 for n in range(100)})
    assert len(str(error.value).splitlines()) == 20


def test_a_damaged_manifest_is_read_or_refused_with_a_line(read):
    rng = random.Random(0)
    pieces = [*"{}[]:-&*!|>'\"\t\n#%?=", "", "<<: ", "!!int ", "!!bool ", "!!set ", "!!binary ", "null", "---\n"]
    for _ in range(500):
        at = rng.randrange(len(CLEAN))
        try:
            assert read(CLEAN[:at] + rng.choice(pieces) + CLEAN[at + rng.randrange(8) :])
        except BadInput as error:
            assert ", line " in str(error)
