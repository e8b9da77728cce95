"""The numbers of docs/reference/limits.md are the code's."""

import gzip
import json
import random

import pytest

from latbench.cli.outline import outline
from latbench.datasets import gzip_size, source
from latbench.datasets.prompts import KEEP_BYTES, read_prompts
from latbench.datasets.traces import read_trace
from latbench.errors import BadInput
from latbench.manifest.reader import parse_spec, read_manifest
from latbench.plan.sizing import longest_s
from support.limits import RESOURCES, STATED, benchmark, names_limit

CLEAN = json.dumps(benchmark())
MANIFESTS = {
    "A manifest, with aliases expanded": CLEAN.ljust,
    "Keys and values of a manifest, with aliases expanded": lambda n: (
        f"{CLEAN}\n---\napiVersion: v1\nkind: Other\n"
        f"a: &a [{'1,' * 99}]\nb: [{'*a,' * (n // 100 - 2)}{'1,' * (n % 100 + 74)}]"
    ),
}


def validate(folder, text):
    (path := folder / "m.yaml").write_text(text)
    return [line for one in read_manifest(path) if one.spec for line in outline(one.name, one.spec, folder)]


@pytest.mark.parametrize("what", [*RESOURCES, *MANIFESTS])
def test_a_manifest_may_reach_a_limit_and_not_pass_it(tmp_path, what):
    make = MANIFESTS.get(what) or (lambda n: json.dumps(RESOURCES[what](n)))
    assert " is valid." in validate(tmp_path, make(STATED[what]))[0]
    with pytest.raises(BadInput) as refusal:
        validate(tmp_path, make(STATED[what] + 1))
    assert names_limit(what, str(refusal.value).partition("m.yaml")[2]), refusal.value


@pytest.mark.parametrize("read", [read_trace, lambda path: read_prompts(path, 0)])
def test_a_file_that_is_too_large_or_unpacks_to_too_many_lines_is_refused_before_it_is_parsed(tmp_path, read):
    with (path := tmp_path / "data").open("wb") as sparse:
        sparse.truncate(STATED["A prompt file or a trace, unpacked"] + 1)
    with pytest.raises(BadInput, match="larger than the limit of 4 GiB"):
        read(str(path))
    most = STATED["Lines of a prompt file or a trace"]
    path.write_bytes(gzip.compress(b"\n" * (most // 100)) * 100)
    with source.open_file(str(path)):
        pass
    path.write_bytes(path.read_bytes() + gzip.compress(b"x"))
    with pytest.raises(BadInput, match=f"limit of {most:,} lines"):
        read(str(path))


def test_gzip_does_not_hide_a_files_size(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "MAX_FILE_BYTES", 2**22)
    (path := tmp_path / "data").write_bytes(gzip.compress(b"{" * (2**22 + 1)))
    with pytest.raises(BadInput, match="larger than the limit"):
        read_prompts(str(path), 0)


@pytest.mark.parametrize("parts", [1, 16])
def test_a_large_gzipped_file_is_judged_by_its_start(tmp_path, monkeypatch, parts):
    draw = random.Random(parts)
    text = "".join(f"prompt {draw.random()}\n" for _ in range(40_000 // parts)).encode()
    (path := tmp_path / "data").write_bytes(gzip.compress(text, 1) * parts)
    monkeypatch.setattr(gzip_size, "SAMPLE_BYTES", 2**17)
    with path.open("rb") as file:
        size = gzip_size.estimated_size(file)
    assert size.unpacked_bytes == pytest.approx(parts * len(text), rel=0 if parts == 1 else 0.02)
    assert size.lines == pytest.approx(40_000, rel=0.02)
    assert read_prompts(str(path), 0, keep_bytes=1000).total == 40_000
    for limit, most in (("MAX_LINES", 39_000), ("MAX_FILE_BYTES", 0.97 * parts * len(text))):
        monkeypatch.setattr(source, limit, int(most))
        with pytest.raises(BadInput, match="to judge by its first"):
            read_prompts(str(path), 0)


def test_a_row_may_reach_its_limit_and_not_pass_it(tmp_path):
    most = STATED["One row of a prompt file or a trace"]
    (path := tmp_path / "data").write_text("x" * most)
    assert len(read_prompts(str(path), 0).rows[0].messages[0]["content"]) == most
    path.write_text("x" * (most + 1))
    with pytest.raises(BadInput, match=f"limit of {most:,} characters"):
        read_prompts(str(path), 0)


@pytest.mark.timeout(60)
def test_a_short_row_costs_nothing_for_the_columns_that_it_lacks(tmp_path):
    (path := tmp_path / "wide.csv").write_text("prompt" + "".join(f",x{n}" for n in range(50_000)) + "\na" * 5000)
    assert read_prompts(str(path), 0).total == 5000


def test_a_replay_has_a_stages_limits(tmp_path):
    (tmp_path / "trace.csv").write_text("Timestamp,Request tokens,Response tokens\n0,9,9\n50000,9,9\n")
    replay = {"trace": {"path": "trace.csv"}}
    with pytest.raises(BadInput, match="the limit is 24h, so shorten it with duration or speed"):
        validate(
            tmp_path,
            json.dumps(benchmark(load={"replay": replay, "warmup": "0s"})).replace('csv"}', 'csv"}, "speed": 0.5'),
        )


def test_the_deadline_of_a_search_is_near_its_time_limit_and_no_deadline_overflows_a_pods_field():
    assert 16 < longest_s(parse_spec(benchmark(load={"search": {}})["spec"])) / 3600 < 20
    workload = {"conversation": {"turns": 50, "thinkTime": "24h"}}
    load = {"stages": [{"concurrency": 1, "requests": 1000}] * 40, "timeout": "24h", "warmup": "24h"}
    assert STATED["Targets"] * longest_s(parse_spec(benchmark(workload=workload, load=load)["spec"])) < 2**31


def test_the_sample_is_as_large_as_stated():
    assert STATED["The sample of a prompt file"] == KEEP_BYTES
