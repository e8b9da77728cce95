"""The gate of a local run: what it is compared with, which stages it confirms, and the history file that it joins."""

import time
from collections.abc import Iterator
from pathlib import Path

from latbench.driver import Allowance, Repeat, RunConfig
from latbench.errors import BadInput
from latbench.regression.confirmation import stages_to_confirm
from latbench.regression.files import change_history_file, read_history
from latbench.regression.gate import gate
from latbench.regression.precheck import why_incomparable
from latbench.regression.record import run_record_of
from latbench.result.run import Result, Tally, TargetResult
from latbench.spec.benchmark import BenchmarkSpec
from latbench.verdict.budget import allowance_for, request_cost


class LocalGate:
    def __init__(self, spec: BenchmarkSpec, baselines: list[Path], history_file: Path | None) -> None:
        """Reads the files, so that a mistake in them shows before any load is sent."""
        if spec.baseline or (baselines and history_file):
            raise BadInput("give only one of --baseline, --history and the manifest's baseline")
        self._spec, self.history_file = spec, history_file
        if history_file:
            self._history = change_history_file(history_file, lambda history: history)
            return
        self._history = read_history(baselines)
        last = self._history.last_gated
        if not last:
            raise BadInput("--baseline: it has no valid run; name a result that was measured validly")
        if cause := why_incomparable(spec, self._history, last.spec):
            raise BadInput(f"--baseline: this run could not be compared with it, as {cause}")

    def judge(self, result: Result) -> Result:
        """The first run of a history starts its baseline. Any other run must have something to compare with."""
        return gate(result, self._history, self._spec.gate_settings, required=not self.history_file)

    def confirmations(self, judged: Result, configs: list[RunConfig]) -> Iterator[RunConfig]:
        self._to_confirm = stages_to_confirm(judged)
        for config in configs:
            if stages := self._to_confirm.get(config.target):
                yield config.model_copy(update={"repeat": Repeat(number=1, kind="Confirmation", stages=stages)})

    def allowance(self, config: RunConfig, targets: dict[str, TargetResult]) -> Allowance:
        """For a confirmation. It goes on from what the target's first measurement used."""
        first, target = targets[config.target], config.target_spec
        finished = {
            name: each.spend for name, each in targets.items() if each.confirmation or name not in self._to_confirm
        }
        since = time.time() - (first.spend.held_s if first.spend else 0)
        allowance = allowance_for(self._spec, target, since, finished, {})
        allowance.earlier_request_cost = request_cost(
            target.price, first.totals.everything if first.totals else Tally()
        )
        return allowance

    def record(self, result: Result) -> None:
        if self.history_file:
            change_history_file(self.history_file, lambda history: history.merged([run_record_of(result)]))
