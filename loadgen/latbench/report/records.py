"""One CSV row for each request, warm-up and cool-down included."""

import csv
from pathlib import Path

import numpy as np

from latbench.analysis.figures import latencies_ms
from latbench.analysis.group_run import GroupRun
from latbench.report.csv import as_text

_TIMES = ("lag_ms", "connect_ms", "ttft_ms", "ttfo_ms", "tpot_ms", "e2e_ms")
_COUNTS = ("prompt_tokens", "output_tokens", "events")
_ROWS_AT_ONCE = 20_000


def _stage_and_phase(group_run: GroupRun, period: int) -> tuple[str | None, str]:
    if period == 0:
        return group_run.stages[0].name, "warmup"
    if period > len(group_run.stages):
        return group_run.stages[-1].name, "cooldown"
    return group_run.stages[period - 1].name, "discarded" if period in group_run.discarded_segments else "measured"


def append_records(path: Path, target: str, group_run: GroupRun) -> None:
    record_store, templates = group_run.record_store, group_run.stage_group.periods[0].templates
    with path.open("a", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        if not file.tell():
            writer.writerow(["target", "stage", "phase", "class", "turn", "id", "error", "sent_at", *_TIMES, *_COUNTS])
        order = np.argsort(record_store.records["start_s"])
        for start in range(0, len(order), _ROWS_AT_ONCE):
            places = order[start : start + _ROWS_AT_ONCE]
            records = record_store.records[places]
            times = [latencies_ms(records, "tpot") if name == "tpot_ms" else records[name] for name in _TIMES]
            figures = zip(
                (f"{at:.6f}" for at in (records["start_s"] + group_run.origin).tolist()),
                *(["" if value != value else f"{value:.4f}" for value in column.tolist()] for column in times),
                *([count or "" for count in records[name].tolist()] for name in _COUNTS),
                strict=True,
            )
            keys = records[["period", "kind", "turn"]].tolist()
            for place, (period, kind, turn), row in zip(places.tolist(), keys, figures, strict=True):
                stage, phase = _stage_and_phase(group_run, period)
                writer.writerow(
                    [
                        target,
                        stage,
                        phase,
                        templates[kind].name,
                        turn + 1,
                        *map(as_text, record_store.labels[place]),
                        *row,
                    ]
                )
