"""Asks a search's stored model about other lengths and objectives, and compares its answers with the truth.

make what-if-study    (needs a C compiler; exits 1 if the answers miss their target)

The servers are those of the capacity study, in virtual time.
"""

import argparse
import math
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import numpy as np

from bench.capacity_study import compile_scheduler, find_capacity
from bench.study_servers import draw_case
from latbench.errors import BadInput
from latbench.performance.what_if import MAX_LENGTH_FACTOR, MIN_LENGTH_FACTOR, Question, predict_capacity, scaled
from latbench.result.capacity import Capacity
from latbench.spec.objective import Objective

MAX_ERROR, MIN_SHARE = 0.1, 0.9
CHANGES = ("Objective", "Prompts", "Replies", "Both")
TRUTH_REQUESTS, MAX_DRAWS = 60_000, 8


class Score(NamedTuple):
    change: str
    error: float | None
    """None where the question was refused."""
    in_range: bool
    note: str


def draw_question(rng, case, change):
    """A question and its true answer. The limit is what the true server shows at a drawn rate, in a long run."""
    for _ in range(MAX_DRAWS):
        factors = np.exp(rng.uniform(math.log(MIN_LENGTH_FACTOR), math.log(MAX_LENGTH_FACTOR), 2))
        prompt_factor = factors[0] if change in ("Prompts", "Both") else 1
        output_factor = factors[1] if change in ("Replies", "Both") else 1
        [lengths] = scaled([case.lengths], prompt_factor, output_factor)
        is_too_long = max(lengths.prompt_tokens) + max(lengths.output_tokens) > case.server.kv_tokens
        if is_too_long or min(lengths.prompt_tokens) <= max(lengths.cached_tokens):
            continue
        changed = case._replace(lengths=lengths)
        means = [round(np.mean(tokens)) for tokens in (lengths.prompt_tokens, lengths.output_tokens)]
        if not case.goal and change != "Objective":
            return Question((), *means), changed.sustained_rate(TRUTH_REQUESTS // 4)
        metric, percentile = case.goal.metric if case.goal else "e2e", int(rng.choice([90, 95, 95, 99]))
        rate = changed.saturation_rate(3000) * rng.uniform(0.5, 0.92)
        # As in the capacity study, a figure that hardly moves with the load defines no capacity.
        below_ms, above_ms = (changed.long_run_ms(metric, percentile, share * rate, 8000) for share in (0.95, 1.05))
        if math.log(above_ms / below_ms) >= 0.05:
            limit_ms = changed.long_run_ms(metric, percentile, rate, TRUTH_REQUESTS)
            objective = Objective(metric=metric, percentile=percentile, max=f"{limit_ms:.3f}ms")
            return Question((objective,), *means), rate
    return None


def score_server(seed):
    compile_scheduler()
    case = draw_case(seed)
    stored = Capacity.model_validate(find_capacity(case).stored())
    scores = []
    for index, change in enumerate(CHANGES):
        if not (drawn := draw_question(np.random.default_rng([5, seed, index]), case, change)):
            continue
        question, truth = drawn
        note = f"{seed} {case.kind}, {change}"
        try:
            answer = predict_capacity(stored, question)
        except BadInput as refusal:
            scores.append(Score(change, None, False, f"{note}: refused, as {refusal}"))
        else:
            error = answer.rate / truth - 1
            note += f": {error:+.1%}, range {answer.low / truth:.2f} to {answer.high / truth:.2f}, {answer.binding}"
            scores.append(Score(change, error, answer.low <= truth <= answer.high, note))
    return scores


def show(name, scores):
    """Prints a row of the table, and returns the share of the answers that met the target."""
    answered = [each for each in scores if each.error is not None]
    within = np.mean([abs(each.error) <= MAX_ERROR for each in answered])
    median, held = np.median([abs(each.error) for each in answered]), np.mean([each.in_range for each in answered])
    worst = max((each.error for each in answered), key=abs)
    counts = f"{len(scores)} | {len(scores) - len(answered)}"
    print(f"| {name} | {counts} | {within:.0%} | {median:.1%} | {worst:+.0%} | {held:.0%} |")
    return within


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=70_000, help="Seeds under 21,000 were used in development.")
    parser.add_argument("--servers", type=int, default=63)
    parser.add_argument("--processes", type=int, default=2)
    options = parser.parse_args()
    scores = []
    with ProcessPoolExecutor(options.processes) as pool:
        for own in pool.map(score_server, range(options.first_seed, options.first_seed + options.servers)):
            scores += own
            print(*(each.note for each in own), sep="\n", flush=True)
    print("\n| Changed | Questions | Refused | Answers within 10% | Median error | Worst | Range holds |")
    print("|---|---|---|---|---|---|---|")
    for change in CHANGES:
        show(change, [each for each in scores if each.change == change])
    return int(show("All", scores) < MIN_SHARE)


if __name__ == "__main__":
    raise SystemExit(main())
