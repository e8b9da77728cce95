"""A server that answers with large errors of many kinds."""

import itertools

from support.limits import STATED
from support.runs import run
from support.scripted import events_for, scripted

MEGABYTE = {"error": {"message": "<é😀" * 2**16 + "x" * 2**18}}


def test_megabytes_of_errors_are_counted_and_leave_a_small_result(tmp_path):
    statuses = itertools.cycle(range(500, 530))

    def script(handler, body):
        return handler.stream(events_for(body)) if body["max_tokens"] == 1 else handler.answer(next(statuses), MEGABYTE)

    with scripted(script) as server:
        stages = [{"concurrency": 8, "requests": 120}]
        found = run(tmp_path, server.url, stages=stages, load={"abortWhen": {"errorRate": 1}})
    errors = found.stage["errors"]
    assert sum(error["count"] for error in errors) == found.stage["requests"]["failed"] == 120
    assert (len(errors), errors[-1]["kind"]) == (STATED["Kinds of error in a stage"] + 1, "Other")
    assert max(len(error["example"]) for error in errors) == STATED["Any text in a result"]
    assert (found.folder / "result.json").stat().st_size < 2**16
    assert len(found.output) < 2**13
