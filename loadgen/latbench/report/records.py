"""Writes records.csv, with a row for each request, warm-up and cool-down included."""

import csv
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from latbench.analysis.group_run import GroupRun
from latbench.latency import LATENCIES, PER_REQUEST_METRICS, SESSION_METRICS
from latbench.report.csv import as_text

_REQUEST_METRICS = [metric for metric in PER_REQUEST_METRICS if metric not in SESSION_METRICS]
_TIMES = ("lag_ms", "connect_ms", *(LATENCIES[metric].column for metric in _REQUEST_METRICS))
_SESSION_TIMES = [LATENCIES[metric].column for metric in SESSION_METRICS]
_COUNTS = ("prompt_tokens", "output_tokens", "events", "inputs", "images")
_ROWS_AT_ONCE = 20_000


def _stage_and_phase(group_run: GroupRun, period: int) -> tuple[str | None, str]:
    if period == 0:
        return group_run.stages[0].name, "warmup"
    if period > len(group_run.stages):
        return group_run.stages[-1].name, "cooldown"
    return group_run.stages[period - 1].name, "discarded" if period in group_run.discarded_periods else "measured"


def _time_cells(times_ms: tuple[float, ...]) -> list[str]:
    return ["" if math.isnan(time_ms) else f"{time_ms:.4f}" for time_ms in times_ms]


def _rows(target: str, group_run: GroupRun, indices: NDArray[np.intp]) -> Iterator[list[object]]:
    records = group_run.record_store.records[indices]
    templates = group_run.stage_group.periods[0].templates
    columns = zip(
        indices.tolist(),
        records["period"].tolist(),
        records["class_index"].tolist(),
        records["turn"].tolist(),
        (records["start_s"] + group_run.origin).tolist(),
        records[list(_TIMES)].tolist(),
        records[list(_COUNTS)].tolist(),
        records[_SESSION_TIMES].tolist(),
        strict=True,
    )
    for index, period, class_index, turn, sent_at, times_ms, counts, session_times_ms in columns:
        stage, phase = _stage_and_phase(group_run, period)
        request_id, error = group_run.record_store.labels[index]
        row: list[object] = [target, stage, phase, templates[class_index].name, turn + 1]
        row += [as_text(request_id), as_text(error), f"{sent_at:.6f}"]
        row += _time_cells(times_ms)
        row += [count or "" for count in counts]
        row += _time_cells(session_times_ms)
        yield row


def append_records(path: Path, target: str, group_run: GroupRun) -> None:
    """Appends a stage group's requests in the order in which they were sent."""
    indices = np.argsort(group_run.record_store.records["start_s"])
    with path.open("a", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        if not file.tell():
            labels = ["target", "stage", "phase", "class", "turn", "id", "error", "sent_at"]
            writer.writerow([*labels, *_TIMES, *_COUNTS, *_SESSION_TIMES])
        for start in range(0, len(indices), _ROWS_AT_ONCE):
            writer.writerows(_rows(target, group_run, indices[start : start + _ROWS_AT_ONCE]))
