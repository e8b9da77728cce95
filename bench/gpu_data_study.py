"""The model's step formula and scheduler against public GPU measurements: `python -m bench.gpu_data_study DIR`.

DIR holds steps-b300/ and requests-vllm/. docs/contributing/studies.md says where they come from. Every error is on data
that the fit did not see.
"""

import gzip
import json
import sys
from pathlib import Path

import numpy as np

from latbench.performance.fit import fit_steps
from latbench.performance.simulation import Requests, Timings, latencies_ms, simulate
from latbench.performance.steps import Steps
from latbench.result.capacity import Curve, ServerModel, StepTime

_B300_STEP_TOKENS = 8192
_BLOCK_STEPS = 200
_HELD_OUT_REQUESTS = 100
_FIRST_COSTS_MS = (15, 0.05, 0.05, 1e-4)
_FIT_ROUNDS, _FIT_CANDIDATES, _FIT_BEST = 25, 40, 8


def _read(file):
    return np.genfromtxt(file, delimiter=",", names=True, dtype=None, encoding="utf-8")


def _print_row(*cells):
    print("|", " | ".join(cells), "|")


def _attention_pairs(rows):
    """The data gives only the sums over a step's prompts, so they are taken to be equal."""
    return rows["ctx_tokens"] * (rows["ctx_kv_tokens"] + rows["ctx_tokens"] / 2) / np.maximum(rows["ctx_requests"], 1)


def _on_curve(curve, counts):
    last_slope_ms = (curve.ms[-1] - curve.ms[-2]) / (curve.counts[-1] - curve.counts[-2])
    return np.interp(counts, curve.counts, curve.ms) + last_slope_ms * (counts - curve.counts[-1]).clip(min=0)


def _by_the_model_ms(seen, unseen):
    no_requests = np.zeros(0, np.int64)
    steps = Steps(
        end_s=np.cumsum(seen["latency_ms"]) / 1e3,
        decoding=seen["decode_requests"].astype(float),
        context_tokens=seen["decode_kv_tokens"].astype(float),
        kv_tokens=seen["decode_kv_tokens"].astype(float),
        prompts=seen["ctx_requests"].astype(float),
        prompt_tokens=seen["ctx_tokens"].astype(float),
        attention_pairs=_attention_pairs(seen),
        sent_s=np.zeros(0),
        first_step=no_requests,
        new_tokens=no_requests,
        request_index=no_requests,
    )
    step_time = fit_steps([steps], _B300_STEP_TOKENS).step_time
    return (
        _on_curve(step_time.by_tokens, unseen["decode_requests"] + unseen["ctx_tokens"])
        + _on_curve(step_time.by_sequences, unseen["decode_requests"])
        + step_time.prefill_ms * (unseen["ctx_tokens"] > 0)
        + step_time.context_token_ms * unseen["decode_kv_tokens"]
        + step_time.attention_pair_ms * _attention_pairs(unseen)
    )


def check_steps(folder):
    print("Steps: median and p95 error of decoding steps, the same of steps with a prompt, and error of the total time")
    for path in sorted(folder.glob("*.csv.gz")):
        with gzip.open(path, "rt") as file:
            rows = _read(file)
        sweep, real = (rows[rows["workload_segment"] == segment] for segment in ("sweep", "real"))
        # Prompts end before the replies do, so the halves have equally many steps with a prompt.
        middle = int(np.median(np.flatnonzero(real["ctx_tokens"])))
        is_even = np.arange(len(real)) // _BLOCK_STEPS % 2 == 0
        splits = {
            "every other block": (real[is_even], real[~is_even]),
            "first half": (real[:middle], real[middle:]),
            "sweep": (sweep, real),
        }
        for fitted_on, (seen, unseen) in splits.items():
            predicted_ms, has_prompt = _by_the_model_ms(seen, unseen), unseen["ctx_tokens"] > 0
            errors = abs(predicted_ms / unseen["latency_ms"] - 1)
            _print_row(
                path.name.removesuffix(".csv.gz"),
                fitted_on,
                *(
                    f"{error:.1%}"
                    for own in (~has_prompt, has_prompt)
                    for error in np.percentile(errors[own], [50, 95])
                ),
                f"{predicted_ms.sum() / unseen['latency_ms'].sum() - 1:+.1%}",
            )


def _server(meta, costs_ms):
    """The limits are the engine's own settings. vLLM 0.19 schedules ahead by default."""
    step_ms, sequence_ms, token_ms, context_token_ms = costs_ms
    engine = meta["engine_kwargs"]
    step_time = StepTime(
        by_tokens=Curve(counts=[0, 1], ms=[step_ms, step_ms + token_ms]),
        by_sequences=Curve(counts=[0, 1], ms=[0, sequence_ms]),
        prefill_ms=0,
        context_token_ms=context_token_ms,
        attention_pair_ms=0,
        median_error=0,
    )
    return ServerModel(
        step_time=step_time,
        max_step_tokens=engine["max_num_batched_tokens"],
        max_sequences=engine["max_num_seqs"],
        kv_tokens=meta.get("kv_cache", {}).get("num_kv_tokens"),
        schedules_ahead=True,
        front_end_ms=0,
        delay_ms=0,
        replicas=engine["data_parallel_size"],
        routing="Even",
    )


def _fit_costs_ms(meta, requests, measured, until_s):
    """The data has no token times to fit steps to. So the cross-entropy method fits four costs to what it does have."""
    events_s = np.array([measured.first_s, measured.last_s])

    def loss_s(log_costs):
        predicted = simulate(_server(meta, np.exp(log_costs)), requests)
        predicted_s = np.array([predicted.first_s, predicted.last_s])
        return abs(np.minimum(predicted_s, until_s) - np.minimum(events_s, until_s)).mean()

    rng, mean, covariance = np.random.default_rng(0), np.log(_FIRST_COSTS_MS), np.eye(len(_FIRST_COSTS_MS))
    for _ in range(_FIT_ROUNDS):
        best = np.array(sorted(rng.multivariate_normal(mean, covariance, _FIT_CANDIDATES), key=loss_s)[:_FIT_BEST])
        covariance = (covariance + (best - mean).T @ (best - mean) / _FIT_BEST) / 2
        mean = best.mean(axis=0)
    return np.exp(mean)


def check_scheduler(folder):
    print("Requests: for TTFT, TPOT and E2E, the median error of a request, and the error of the p95")
    for path in sorted(folder.glob("*.meta.json")):
        name, meta = path.name.removesuffix(".meta.json"), json.loads(path.read_text())
        rows = np.sort(_read(folder / f"{name}.csv"), order="queued_s")
        zeros, outputs = np.zeros(len(rows), np.int64), rows["output_tokens"]
        requests = Requests(rows["queued_s"], rows["prompt_tokens"], zeros, outputs, outputs - 1, zeros)
        measured = Timings(rows["scheduled_s"], rows["first_token_s"], rows["last_token_s"])
        unseen = slice(-_HELD_OUT_REQUESTS, None)
        costs_ms = _fit_costs_ms(meta, requests, measured, until_s=measured.first_s[unseen].min())
        predicted, cells = simulate(_server(meta, costs_ms), requests), []
        for metric in ("ttft", "tpot", "e2e"):
            real_ms, predicted_ms = (latencies_ms(requests, each, metric)[unseen] for each in (measured, predicted))
            p95_error = np.percentile(predicted_ms, 95) / np.percentile(real_ms, 95) - 1
            cells += [f"{np.median(abs(predicted_ms / real_ms - 1)):.1%}", f"{p95_error:+.1%}"]
        _print_row(name, *cells)


if __name__ == "__main__":
    if len(sys.argv) != 2 or not all(Path(sys.argv[1], part).is_dir() for part in ("steps-b300", "requests-vllm")):
        raise SystemExit("give the folder that holds steps-b300/ and requests-vllm/: make gpu-data DATA=FOLDER")
    check_steps(Path(sys.argv[1], "steps-b300"))
    check_scheduler(Path(sys.argv[1], "requests-vllm"))
