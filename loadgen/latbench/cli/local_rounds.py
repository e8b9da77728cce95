"""The rounds of a local run whose baseline is one of its targets."""

import time
from collections.abc import Iterator

from latbench.driver import Allowance, Repeat, RunConfig
from latbench.regression.round_result import result_of_rounds
from latbench.regression.rounds import Records, has_ended, record_round, round_order, round_spec
from latbench.result.run import Result, Tally, TargetResult
from latbench.spec.benchmark import BenchmarkSpec
from latbench.verdict.budget import allowance_for, request_cost


class LocalRounds:
    def __init__(self, spec: BenchmarkSpec) -> None:
        self.number = 0
        self._spec = spec
        self._records: Records = {target.name: [] for target in spec.targets}
        self._measured: dict[str, dict[int, TargetResult]] = {target.name: {} for target in spec.targets}

    def turns(self, configs: list[RunConfig]) -> Iterator[RunConfig]:
        """Each must have been measured and saved before the next is asked for."""
        by_name = {config.target: config for config in configs}
        while True:
            self.number += 1
            update = {"spec": round_spec(self._spec, self.number), "repeat": Repeat(number=self.number, kind="Round")}
            for name in round_order(self._spec, self.number):
                yield by_name[name].model_copy(update=update)
                if has_ended(self._spec, self._records):
                    return

    def allowance(self, config: RunConfig) -> Allowance:
        """A target's use goes on from its earlier rounds. The other targets' turns do not count."""
        target, spend = config.target_spec, self._latest(config.target).spend
        held_s = spend.held_s if spend else 0
        allowance = allowance_for(self._spec, target, time.time() - held_s, {}, {})
        sent = sum((record.sent for record in self._records[target.name]), Tally())
        allowance.earlier_request_cost = request_cost(target.price, sent)
        return allowance

    def save(self, target: TargetResult) -> None:
        """Takes the place of what was saved earlier in this round."""
        self._measured[target.name][self.number] = target
        self._records[target.name][self.number - 1 :] = [record_round(self._spec, self.number, target)]

    def result(self, name: str, cancelled: bool) -> Result:
        def measured(target: str, number: int) -> TargetResult:
            return self._measured[target][number].model_copy(update={"spend": self._latest(target).spend})

        return result_of_rounds(name, self._spec, self._records, measured, cancelled)

    def _latest(self, target: str) -> TargetResult:
        return next(reversed(self._measured[target].values()), TargetResult(name=target))
