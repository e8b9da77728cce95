import pytest

from support.control_plane import ROOT
from support.deployed import shell, with_image

CHART = ROOT / "charts/latbench-compare"
# The pools' capacities by concurrency are their batch limits. Those by rate are from long runs in virtual time.
BY_CONCURRENCY = "--set=load.search.by=Concurrency,load.search.tolerance=0.1,load.search.timeLimit=2m"
BY_RATE = "--set=load.search.tolerance=0.25"
CONCURRENCIES, RATES = {"a100": 2, "h100": 4}, {"a100": 1.33, "h100": 4.19}


def install(ns, release, *flags):
    values = with_image((CHART / "examples/simulated.yaml").read_text())
    notes = shell("helm", "install", release, CHART, "-n", ns.name, "-f", "-", *flags, text=values)
    return notes.split("kubectl wait lb/")[1].split()[0]


@pytest.mark.timeout(600)
def test_one_helm_install_finds_each_pools_capacity_and_the_cheapest_which_follows_the_prices(ns, gpu_pools):
    by_rate = install(ns, "cheap", BY_RATE)
    by_concurrency = install(ns, "dear", BY_CONCURRENCY, "--set=pools.h100.price.perGpuHour=5.5")
    for name, winner in {by_rate: "h100", by_concurrency: "a100"}.items():
        status = ns.measured(name)
        assert status["comparison"].get("winner") == winner, status["comparison"]
        for target in ns.result(name).targets:
            print(name, target.name, f"{target.capacity.load_seconds:.0f} s:", target.capacity.message)
            if name == by_rate:
                assert target.capacity.method == "Model", target.capacity.message
                assert target.capacity.rate == pytest.approx(RATES[target.name], rel=0.15)
            else:
                assert target.capacity.concurrency == pytest.approx(CONCURRENCIES[target.name], rel=0.1)
            assert target.name.upper() in target.setup.gpu_product
            assert None not in dict(target.setup.cold_start).values()
            at_capacity = next(stage for stage in target.stages if stage.name == target.capacity.stage)
            assert at_capacity.gpu.joules_per_output_token > 0 and at_capacity.cost.per_million_output_tokens > 0
        ns.emptied(name)


def test_targets_that_do_not_fit_together_take_turns_and_one_that_crashes_stops_no_other(ns, gpu_pools):
    def target(name, script, **vllm):
        container = {
            "name": "vllm",
            "command": ["sh", "-c", script, "--"],
            "resources": {"requests": {"cpu": "100m", "memory": "128Mi", "ephemeral-storage": "10Mi"}},
        }
        pool = {"nvidia.com/gpu.product": "NVIDIA-A100-SXM4-80GB"}
        shared = {"model": "m", "image": with_image("latbench:dev"), "nodeSelector": pool}
        return {"name": name, "vllm": shared | {"podTemplate": {"spec": {"containers": [container]}}} | vllm}

    serve = "exec latbench simulate --host=0.0.0.0 --step-ms=200"
    targets = [target(name, serve, gpus=2, replicas=2) for name in "ab"]
    targets.append(target("broken", "echo loading; echo no such model; exit 1"))
    load = {"warmup": "0s", "stages": [{"concurrency": 2, "requests": 4}]}
    ns.benchmark("crowd", targets=targets, workload={"promptTokens": 50, "outputTokens": 3}, load=load)
    ns.measured("crowd")
    a, b, broken = ns.result("crowd").targets
    assert (a.passed, b.passed, a.setup.replicas, b.setup.replicas) == (True, True, 2, 2)
    assert a.ended < b.started or b.ended < a.started
    assert (broken.error.reason, broken.error.log) == ("ServerCrashed", ["loading", "no such model"])
    ns.emptied("crowd")
