from support.cluster import conditions
from support.deployed import SHORT
from support.scheduled import Scheduled

POOL = {"nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3"}
TEMPLATE = {
    "targets": [{"name": "copy", "vllm": {"fromDeployment": "llm", "nodeSelector": POOL}}],
    "workload": SHORT | {"outputTokens": 3},
    # One at a time: with more, whether a request catches a step or waits for the next is left to chance.
    "load": {"warmup": "0s", "stages": [{"concurrency": 1, "requests": 8}]},
}


def test_a_schedule_is_green_then_red_for_a_server_that_is_slower_twice_and_green_once_that_is_accepted(ns, gpu_pools):
    ns.serve("llm", "--slowdown=1")
    schedule, runs = Scheduled(ns, TEMPLATE), []

    def night():
        return schedule.after_valid_run(runs.append)

    status = night()
    assert (status["historyRuns"], status["lastRun"]["phase"]) == (len(runs), "Passed"), status["message"]

    slower = ns.get("Deployment", "llm")
    slower["spec"]["template"]["spec"]["containers"][0]["args"][-1] = "--slowdown=1.5"
    ns.patch("Deployment", "llm", spec=slower["spec"])
    status = night()
    assert conditions(status)["Regressed"]["status"] == "True", status["message"]
    result = ns.result(status["lastRun"]["name"])
    assert "in a second run" in result.verdict.reasons[0] and "; --slowdown 1 to 1.5" in result.verdict.reasons[0]
    [first] = result.targets
    assert first.confirmation.started > first.ended and first.confirmation.stages[0].requests.succeeded == 8

    ns.kubectl(*status["message"].partition("To accept it: kubectl ")[2].split())
    schedule.when(lambda status: conditions(status)["Regressed"]["status"] == "False")
    status = night()
    assert status["message"].startswith("No regression") and conditions(status)["Passed"]["status"] == "True"
    assert ns.counted("llm") == [0, 0, 0]
