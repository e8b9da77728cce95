"""Runs the tuner against made-up capacities, with no search."""

from latbench.result.tuning import Agreement, Predicted, Trial
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.managed import Vllm
from latbench.spec.search import Search
from latbench.tuning.candidates import candidates_of, with_settings
from latbench.tuning.choice import next_trial
from latbench.tuning.conclusion import conclude
from latbench.tuning.trials import step_settings
from latbench.verdict.build import build_result
from support.modelled import modelled_target


def server_with(tune, **fields):
    return Vllm.model_validate({"model": "m", "tune": tune} | fields)


def flags_of(server):
    return {flag: value for flag, _, value in (argument.partition("=") for argument in server.args or [])}


def run_trials(server, rate_of, has_model=True):
    """`rate_of` gives the capacity of a candidate's server, or None if it runs out of memory."""
    candidates, trials = candidates_of(server), []
    rates = [rate_of(with_settings(server, settings)) for settings in candidates]
    groups = [step_settings(server, settings) for settings in candidates]
    while planned := next_trial(server, Search(), trials):
        tried, rate = planned.candidate, rates[planned.candidate]
        trial = Trial(candidate=tried, kind=planned.kind, seconds=300, rate=rate)
        if rate is None:
            trial.failure = "OutOfMemory: the KV cache has no room"
        elif rate:
            trial.tolerance, trial.e2e_ms = planned.search.tolerance * 0.6, 900 + 40 * rate + 7 * tried
            trial.agreement = Agreement(prompts=32, share=0.94, baseline_share=0.97, differs=False)
            # A model knows nothing of the memory that a higher limit takes.
            trial.predicted = [
                Predicted(candidate=index, rate=rates[index] or 1.2 * rate, e2e_ms=900 + 40 * rate + 7 * index)
                for index, group in enumerate(groups)
                if has_model and group == groups[tried] and index not in (0, tried)
            ]
        trials.append(trial)
    return trials


def tuned_result(value="fp8"):
    """A pool of 4 GPUs that does best as two replicas with a smaller KV cache type. One GPU cannot hold the model."""

    def rate_of(server):
        flags = flags_of(server)
        batch = {"64": 0.7, "256": 0.97}.get(flags.get("--max-num-seqs"), 1)
        batch *= {"1024": 0.88, "2048": 0.96, "16384": 0.98}.get(flags.get("--max-num-batched-tokens"), 1)
        layout = {4: 20, 2: 26}.get(server.gpus)
        return layout and layout * batch * (1.15 if "--kv-cache-dtype" in flags else 1)

    tune = {"args": {"--kv-cache-dtype": [False, value]}}
    fields = {"model": "Qwen/Qwen3-32B", "gpus": 4, "args": ["--max-model-len", "8192"], "tune": tune}
    target_spec = {"name": "h100", "vllm": fields, "price": {"perGpuHour": 2.5}}
    spec = BenchmarkSpec.model_validate({"targets": [target_spec], "load": {"search": {}}, "currency": "USD"})
    server = spec.targets[0].vllm
    target = modelled_target("h100", 29.9, 3)
    target.setup = target.setup.model_copy(update={"gpus_per_replica": 2, "replicas": 2, "simulated": True})
    target.tuning = conclude(server, Search(), run_trials(server, rate_of))
    return build_result("made-up", spec, [target], False)
