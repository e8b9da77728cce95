"""One CSV row for each request, warm-up and cool-down included."""

import csv
from pathlib import Path

import numpy as np

from latbench.analysis.figures import latencies_ms
from latbench.analysis.group_run import Course
from latbench.report.csv import as_text

_TIMES = ("lag_ms", "connect_ms", "ttft_ms", "ttfo_ms", "tpot_ms", "e2e_ms")
_COUNTS = ("prompt_tokens", "output_tokens", "events")
_ROWS_AT_ONCE = 20_000


def _stage_and_phase(course: Course, segment: int) -> tuple[str | None, str]:
    if segment == 0:
        return course.stages[0].name, "warmup"
    if segment > len(course.stages):
        return course.stages[-1].name, "cooldown"
    return course.stages[segment - 1].name, "discarded" if segment in course.discarded_segments else "measured"


def append_records(path: Path, target: str, course: Course) -> None:
    ledger, molds = course.ledger, course.leg.segments[0].molds
    with path.open("a", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        if not file.tell():
            writer.writerow(["target", "stage", "phase", "class", "turn", "id", "error", "sent_at", *_TIMES, *_COUNTS])
        order = np.argsort(ledger.records["start_s"])
        for start in range(0, len(order), _ROWS_AT_ONCE):
            places = order[start : start + _ROWS_AT_ONCE]
            records = ledger.records[places]
            times = [latencies_ms(records, "tpot") if name == "tpot_ms" else records[name] for name in _TIMES]
            figures = zip(
                (f"{at:.6f}" for at in (records["start_s"] + course.origin).tolist()),
                *(["" if value != value else f"{value:.4f}" for value in column.tolist()] for column in times),
                *([count or "" for count in records[name].tolist()] for name in _COUNTS),
                strict=True,
            )
            keys = records[["segment", "kind", "turn"]].tolist()
            for place, (segment, kind, turn), row in zip(places.tolist(), keys, figures, strict=True):
                stage, phase = _stage_and_phase(course, segment)
                writer.writerow(
                    [target, stage, phase, molds[kind].name, turn + 1, *map(as_text, ledger.labels[place]), *row]
                )
