"""Lets a fitted model choose a search's probes, and hands over to bisection where the model does not fit.

A ramp of short bursts gives the model its first data. Then the server is probed at the model's capacity, until the
model's replays agree with those probes and one of them has passed. Distances between loads are natural logarithms.
"""

import math
from collections.abc import Sequence

import numpy as np

from latbench.capacity.estimate import Estimate, Workload, corrected_estimate, rough_estimate, stored_model
from latbench.capacity.evidence import QUEUE, Probe, ProbeOutcome
from latbench.capacity.finding import capacity_of, rounded_share, stage_name
from latbench.capacity.search import FULL_PROBES_IN_TIME_LIMIT, MAX_LEVEL, next_probe, rounded_level, sized_probe
from latbench.performance.prediction import Goal
from latbench.performance.steps import DoesNotFit, Observation
from latbench.result.capacity import Capacity, ClassLengths, Limit
from latbench.spec.objective import samples_needed
from latbench.spec.search import Search

MAX_RAMP_PROBES = 14
MAX_CHECKS = 8
MAX_REQUEST_ERROR = 0.15
MAX_SHIFT = 0.2
MAX_CHECK_REQUESTS = 20_000
MAX_CHECK_TOKENS = 1_000_000
"""With its warm-up, a probe then stays within the token times that a coordinator keeps."""
_MIN_RAMP_REQUESTS, _RAMP_LATENCIES, _MIN_RAMP_S = 4, 2.5, 1.0
_MAX_FAILED_RAMP_PROBES = 4
_MIN_RAMP_OVERLOAD, _MAX_RAMP_OVERLOAD = 1.25, 2.0
_CHECK_S, _CHECK_TOLERANCE = 150, 0.05
"""A probe's length at this tolerance."""
_MIN_CHECKS, _LONG_CHECK_S = 2, 400
"""Two probes, or one long one, average out the slow changes in a server's speed."""
_CHECK_GROWTH, _MAX_CHECK_GROWTH = 1.5, 4
_MAX_LATENCY_GROWTH = 4
_NEAR = 0.2
_SATURATING_FACTOR = 1.1
_BELOW_IN_TOLERANCES, _ABOVE_IN_TOLERANCES = 0.4, 0.3
"""How far from the model's capacity the probe that passed may be."""
_SAMPLING_ERROR_IN_TOLERANCES = 0.6
_MIN_UNCERTAINTY_IN_TOLERANCES, _MAX_UNCERTAINTY_IN_TOLERANCES = 0.35, 3


class GuidedSearch:
    """Call `next_probe`, run that probe, and give its outcome to `add`, until `next_probe` returns a Limit."""

    def __init__(
        self,
        search: Search,
        goals: Sequence[Goal],
        why_no_model: str | None,
        has_turns: bool = False,
        stated_kv_tokens: int | None = None,
    ) -> None:
        """`why_no_model` is given where it is known beforehand that the model does not cover the search."""
        self._search, self._goals, self._has_turns = search, list(goals), has_turns
        self._tolerance, self._cap = math.log1p(search.tolerance), search.max or MAX_LEVEL
        self._why_no_model, self._stated_kv_tokens = why_no_model, stated_kv_tokens
        self.history: list[ProbeOutcome] = []
        self._observations: list[Observation] = []
        """One for each outcome, while the model is in use."""
        self._workload = Workload([])
        self._estimate: Estimate | None = None
        self._next: Probe | Limit = next_probe(search, [])

    @property
    def uses_model(self) -> bool:
        return self._search.by == "Rate" and not self._why_no_model

    @property
    def estimated_rate(self) -> float | None:
        is_known = self.uses_model and self._estimate and self._estimate.is_covered
        return self._estimate.prediction.rate if self._estimate and is_known else None

    def next_probe(self) -> Probe | Limit:
        return self._next

    def give_up_model(self, why: str) -> None:
        self._why_no_model, self._observations = why, []

    def add(
        self, outcome: ProbeOutcome, observation: Observation | None, planned: list[ClassLengths] | None = None
    ) -> None:
        """May compute for several seconds. `planned` has the lengths that the workload draws from, if it says."""
        self.history.append(outcome)
        if self.uses_model:
            assert observation
            self._observations.append(observation)
            self._workload = _workload(self._observations, planned)
            try:
                self._next = self._choose()
                return
            except DoesNotFit as error:
                self.give_up_model(str(error))
        self._next = next_probe(self._search, self.history)

    def capacity(self, limit: Limit) -> Capacity:
        """What is established. May compute for several seconds once the search is over."""
        if self.uses_model and limit == "Server":
            return self._confirmed_capacity()
        found = capacity_of(self._search, self.history, limit, self._has_turns)
        if not (self.uses_model and limit == "Interrupted"):
            found.method = "Measurement"
        if self._search.by == "Rate" and self._why_no_model:
            found.why_no_model = self._why_no_model
            if limit in ("Server", "Budget"):
                found.message += f"; searched by measurement alone, as {self._why_no_model}"
        return found

    def _with_purpose(self, purpose: str) -> list[ProbeOutcome]:
        return [outcome for outcome in self.history if outcome.probe.purpose == purpose]

    @property
    def left_s(self) -> float:
        return self._search.time_limit.seconds - sum(outcome.load_s for outcome in self.history)

    @property
    def _needs_samples(self) -> bool:
        return not self._estimate or self._estimate.sampling_error > _SAMPLING_ERROR_IN_TOLERANCES * self._tolerance

    def _choose(self) -> Probe | Limit:
        if not self.history[0].passed:
            raise DoesNotFit("even lone requests failed")
        if self._with_purpose("Check"):
            return self._after_check()
        return self._after_ramp_probe()

    def _after_ramp_probe(self) -> Probe | Limit:
        ramp, lone_s = self._with_purpose("Ramp"), self.history[0].latency_s
        if not ramp:
            return self._ramp_probe(1 / lone_s, max(_RAMP_LATENCIES, _MIN_RAMP_S / lone_s))
        last = ramp[-1].probe
        if len(ramp) < 2:
            return self._ramp_probe(2 * last.level, 2 * last.requests)
        self._estimate = rough_estimate(self._observations, self._workload, self._goals)
        rate, is_covered = self._estimate.prediction.rate, self._estimate.is_covered
        failures = sum(not outcome.passed for outcome in ramp)
        if not rate and failures < _MAX_FAILED_RAMP_PROBES / 2 and len(ramp) < MAX_RAMP_PROBES:
            return self._ramp_probe(2 * last.level, 2 * last.requests)  # A fit to so few requests can be far off.
        if not rate:
            raise DoesNotFit("the model finds no load that meets the objectives")
        if last.level >= self._cap and rate >= self._cap:
            raise DoesNotFit("the model puts the capacity above the cap")
        has_limit = bool(self._estimate.model.max_sequences or self._estimate.model.kv_tokens)
        is_strained = has_limit or not ramp[-1].passed or last.level >= self._cap
        # A server that has failed several ever longer bursts has shown every limit that matters below them.
        is_covered |= failures >= _MAX_FAILED_RAMP_PROBES
        if is_covered and is_strained and last.level >= min(_MIN_RAMP_OVERLOAD * rate, self._cap):
            return self._check(rate)
        if len(ramp) >= MAX_RAMP_PROBES:
            raise DoesNotFit("the ramp reached no limit of the engine")
        # Once the rate is high enough, only a longer burst fills the server further.
        highest = max(last.level, _MAX_RAMP_OVERLOAD * rate) if is_strained else math.inf
        level = min(2 * last.level, highest)
        return self._ramp_probe(level, 2 * last.requests)

    def _ramp_probe(self, rate: float, requests: float) -> Probe:
        level = rounded_level("Rate", rate, self._cap)
        requests = max(_MIN_RAMP_REQUESTS, round(requests * level / rate))
        if requests / level > self.left_s / FULL_PROBES_IN_TIME_LIMIT:
            raise DoesNotFit("load.search.timeLimit leaves no time to fit a model")
        return Probe("Rate", level, requests, warmup_s=0, purpose="Ramp")

    def _check(self, rate: float) -> Probe:
        """Each probe that fails by chance moves the next one down a little, so that one soon passes."""
        if rate >= self._cap:
            raise DoesNotFit("the model puts the capacity above the cap")
        checks, classes = self._with_purpose("Check"), self._workload.classes
        failures = sum(not outcome.passed for outcome in checks)
        level = rounded_level("Rate", rate / math.exp(self._tolerance * min(0.05 + 0.07 * failures, 0.3)))
        seconds = _CHECK_S * (_CHECK_TOLERANCE / self._search.tolerance) ** 2
        if self._needs_samples:
            seconds *= min(_CHECK_GROWTH ** max(0, len(checks) + 1 - _MIN_CHECKS), _MAX_CHECK_GROWTH)
        seconds = min(seconds, self._search.time_limit.seconds / FULL_PROBES_IN_TIME_LIMIT)
        output_tokens = max(float(np.mean(each.output_tokens)) for each in classes)
        requests = min(level * seconds, MAX_CHECK_REQUESTS, MAX_CHECK_TOKENS / output_tokens)
        for goal in self._goals:
            total_weight = sum(each.weight for each in classes)
            share = 1 if goal.class_index is None else 0.8 * classes[goal.class_index].weight / total_weight
            requests = max(requests, samples_needed(goal.percentile) / share + 1)
        probe = sized_probe("Rate", (level, requests), self._latency_s(level), math.inf, self.left_s)
        if not isinstance(probe, Probe):
            raise DoesNotFit("load.search.timeLimit leaves no time to confirm a model")
        return probe._replace(purpose="Check")

    def _latency_s(self, level: float) -> float:
        """How long a reply takes at this rate. A probe that failed overstates it by its queue, so that is capped."""
        newest_first = self.history[::-1]
        nearest_first = sorted(
            newest_first, key=lambda each: (each.probe.by != "Rate", abs(math.log(each.probe.level / level)))
        )
        passed = next(each for each in nearest_first if each.passed)
        return min(nearest_first[0].latency_s, _MAX_LATENCY_GROWTH * passed.latency_s)

    def _after_check(self) -> Probe | Limit:
        level = self.history[-1].probe.level
        near = [
            observation
            for outcome, observation in zip(self.history, self._observations, strict=True)
            if outcome.probe.purpose == "Check" and abs(math.log(outcome.probe.level / level)) < _NEAR
        ]
        self._estimate = estimate = corrected_estimate(
            self._observations, near, self._workload, self._goals, level, self._stated_kv_tokens
        )
        rate, checks = estimate.prediction.rate, self._with_purpose("Check")
        # Near saturation, a slight error in speed adds up to a long or a short queue.
        max_error = MAX_REQUEST_ERROR * max(1, estimate.prediction.slope / 5)
        if estimate.model.replicas > 1 and estimate.model.routing == "Even":
            max_error *= 2  # The replay spreads requests as evenly as the router did, but not to the same replicas.
        if estimate.request_error > max_error:
            raise DoesNotFit(f"the model's replay of a probe was {estimate.request_error:.0%} off for most requests")
        # A first probe that was far from the capacity may have met other limits than those that decide it.
        is_first_and_far = len(checks) == 1 and not math.exp(-_NEAR) < rate / level < math.exp(_NEAR)
        max_shift = MAX_SHIFT + min(estimate.sampling_error, MAX_SHIFT / 2)
        if not rate or (estimate.shift > max_shift and not is_first_and_far):
            raise DoesNotFit("the model's replay of a probe missed its percentiles")
        has_lasted = len(near) >= _MIN_CHECKS or self.history[-1].load_s >= _LONG_CHECK_S
        is_last = len(checks) >= MAX_CHECKS
        # Only a server that falls behind shows how much it can take.
        was_saturated = any(outcome.probe.level > rate * math.sqrt(_SATURATING_FACTOR) for outcome in checks)
        if not (estimate.prediction.binding or was_saturated or is_last) and rate * _SATURATING_FACTOR < self._cap:
            return self._check(rate * _SATURATING_FACTOR)
        if self._confirming_probe(rate) and has_lasted and (is_last or not self._needs_samples):
            if estimate.uncertainty > _MAX_UNCERTAINTY_IN_TOLERANCES * self._tolerance:
                raise DoesNotFit(f"the model left the capacity uncertain by {math.expm1(estimate.uncertainty):.0%}")
            return "Server"
        if is_last:
            raise DoesNotFit(f"{MAX_CHECKS} probes at the model's capacity did not confirm it")
        # Where the correction changes with the load, full steps would swing from one side of the capacity to the other.
        is_swinging = len(checks) > 1 and abs(math.log(rate / level)) > _NEAR / 2
        return self._check(math.sqrt(rate * level) if is_swinging and estimate.prediction.binding else rate)

    def _confirming_probe(self, rate: float) -> ProbeOutcome | None:
        """The probe nearest to this rate that passed, if it is near enough."""
        lowest = rate / math.exp(_BELOW_IN_TOLERANCES * self._tolerance)
        highest = rate * math.exp(_ABOVE_IN_TOLERANCES * self._tolerance)
        passing = [
            outcome
            for outcome in self._with_purpose("Check")
            if outcome.passed and outcome.enough_samples and lowest <= outcome.probe.level <= highest
        ]
        return min(passing, key=lambda outcome: abs(math.log(outcome.probe.level / rate)), default=None)

    def _confirmed_capacity(self) -> Capacity:
        estimate = self._estimate
        assert estimate
        prediction = estimate.prediction
        confirming = self._confirming_probe(prediction.rate)
        assert confirming
        rate = confirming.probe.level
        names = [stage_name(number, outcome.probe) for number, outcome in enumerate(self.history, 1)]
        # A wide tolerance keeps the probes too short to show a server's slower changes, however well they agree.
        uncertainty = max(estimate.uncertainty, _MIN_UNCERTAINTY_IN_TOLERANCES * self._tolerance)
        tolerance = rounded_share(uncertainty + abs(math.log(rate / prediction.rate)))
        binding = prediction.binding.name if prediction.binding else QUEUE
        failing = [each.probe.level for each in self.history[1:] if not each.passed]
        probes = zip(names[1:], self.history[1:], self._observations[1:], strict=True)
        return Capacity(
            rate=rate,
            stage=next(name for name, outcome in zip(names, self.history, strict=True) if outcome is confirming),
            first_failing=min((level for level in failing if level > rate * (1 + tolerance)), default=None),
            binding=binding,
            limited_by="Server",
            tolerance=tolerance,
            message=(
                f"capacity is {rate:g} requests/s (within {tolerance:.1%}); a higher load fails on {binding};"
                f" found by a model of the server, and confirmed by {len(self._with_purpose('Check'))} probes"
            ),
            probes=len(self.history),
            load_seconds=sum(outcome.load_s for outcome in self.history),
            method="Model",
            model=stored_model(
                estimate, self._workload, {(name, outcome.probe.level): seen for name, outcome, seen in probes}
            ),
        )


def _workload(observations: Sequence[Observation], planned: list[ClassLengths] | None) -> Workload:
    """Cache hits are always as observed. So are the lengths, where the workload does not fix them."""
    prompt_tokens, cached_tokens, output_tokens, class_index = (
        np.concatenate([getattr(observation.requests, column) for observation in observations])
        for column in ("prompt_tokens", "cached_tokens", "output_tokens", "class_index")
    )
    if planned:
        hits = [cached_tokens[class_index == index].tolist() or [0] for index in range(len(planned))]
        return Workload(
            [each.model_copy(update={"cached_tokens": own}) for each, own in zip(planned, hits, strict=True)]
        )
    classes = []
    for index in range(class_index.max() + 1):
        own = class_index == index
        classes.append(
            ClassLengths(
                weight=max(int(own.sum()), 0.5),
                prompt_tokens=prompt_tokens[own].tolist() or [1],
                cached_tokens=cached_tokens[own].tolist() or [0],
                output_tokens=output_tokens[own].tolist() or [1],
            )
        )
    spread = max(float(tokens.std() / tokens.mean()) for tokens in (prompt_tokens, output_tokens))
    return Workload(classes, spread / math.sqrt(len(class_index)))
