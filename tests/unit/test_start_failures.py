"""The fixtures are whole logs of vLLM 0.36.0, from tests/servers, with only their paths changed."""

from pathlib import Path

import pytest

from latbench_operator.names import COMPONENT
from latbench_operator.pods.diagnosis import pod_failure
from latbench_operator.waits import OUT_OF_MEMORY_REASONS

LOGS = Path(__file__).parents[1] / "captures/vllm-start-failures"
ENGINE_FAILED = "(APIServer pid=1) RuntimeError: Engine core initialization failed. See root cause above.\n"


def failure_with(log, *args):
    ended = {"name": "vllm", "state": {"terminated": {"exitCode": 1, "message": log}}}
    pod = {
        "metadata": {"name": "s", "labels": {COMPONENT: "server"}},
        "spec": {"containers": [{"name": "vllm", "args": list(args)}]},
        "status": {"phase": "Failed", "containerStatuses": [ended]},
    }
    return pod_failure(pod).fault()


@pytest.mark.parametrize(
    ("name", "reason", "cause", "advice"),
    [
        ("kv-cache-too-small", "KvCacheTooSmall", "larger than the available KV cache", "lower --max-model-len"),
        ("context-too-long", "ContextTooLong", "max_model_len (100000) is greater", "or leave it out"),
        ("unknown-flag", "BadServerArgument", "--no-such-flag=8", "correct args"),
        ("missing-model", "ModelUnavailable", "LocalEntryNotFoundError", "check the spelling of model"),
    ],
)
def test_a_real_log_gives_its_root_cause_and_advice(name, reason, cause, advice):
    fault = failure_with((LOGS / f"{name}.log").read_text())
    assert fault.reason == reason and cause in fault.message and advice in fault.message, fault
    assert (fault.reason in OUT_OF_MEMORY_REASONS) == (name == "kv-cache-too-small")


def test_an_unknown_cause_is_the_first_error_without_its_secrets_and_a_warning_is_no_cause():
    warning = "(APIServer pid=1) WARNING 01-04 14:58:22 [a.py:1] `OSError: out of memory` may follow\n"
    error = "(EngineCore pid=7) ERROR 01-04 14:58:23 [core.py:9] KeyError: bad key sk-canary\n"
    fault = failure_with(f"{warning}{error}Traceback (most recent call last):\n{ENGINE_FAILED}", "--api-key=sk-canary")
    assert (fault.reason, fault.message) == ("ServerCrashed", "server pod s exited with code 1: KeyError: bad key ***")
    assert len(fault.log) == 2 and "canary" not in str(fault)


def test_a_lack_of_gpu_memory_is_found_behind_the_tracebacks_that_follow_it():
    error = "(Worker_TP0 pid=9) ERROR 01-04 14:58:23 [a.py:9] torch.OutOfMemoryError: CUDA out of memory.\n"
    frames = "(APIServer pid=1) Traceback (most recent call last):\n" + '  File "a.py", line 1\n' * 500
    assert failure_with(error + frames + ENGINE_FAILED).reason == "ServerOutOfMemory"
