"""How each peer is installed, run at its best on one core, and read."""

import json
import os
import subprocess
import sys
from functools import cache, partial

from bench.trial import StageMetrics, Tool
from support.referee import ROOT
from support.servers import server_path

HOME = ROOT / ".cache/peers"


def environment(name, *requirements, python=None):
    """The bin folder of a scratch environment that holds the requirements."""
    folder = HOME / name
    stamp, wanted = folder / "requirements", " ".join(requirements)
    if not stamp.exists() or stamp.read_text() != wanted:
        uv = [server_path("uv"), "--quiet"]
        links = [f"--find-links={link}" for link in os.environ.get("PIP_FIND_LINKS", "").split()]
        interpreter = _conda_python(python) if python else sys.executable
        subprocess.run([*uv, "venv", "--clear", "-p", interpreter, folder], check=True)
        subprocess.run([*uv, "pip", "install", "--compile-bytecode", "-p", folder, *links, *requirements], check=True)
        stamp.write_text(wanted)
    return folder / "bin"


@cache
def _conda_python(version):
    prefix = HOME / f"python{version}"
    if not prefix.exists():
        mamba = [os.environ.get("MAMBA_EXE", "micromamba"), "create", "-qy", "-r", HOME / "mamba", "-p", prefix]
        subprocess.run([*mamba, "--override-channels", "-c", "conda-forge", f"python={version}"], check=True)
    return prefix / "bin/python"


def _load_json(path):
    return json.loads(path.read_text())


def _vllm(program, load, url, folder, seed):
    # Warm-up requests leave together, so this many opens every connection that the run will need.
    connections = round(1.3 * load.rate) + 20
    return [
        server_path(program),
        *f"""bench serve --backend openai-chat --endpoint /v1/chat/completions --base-url {url} --model referee
        --dataset-name random --random-input-len {load.prompt_tokens} --random-output-len {load.output_tokens}
        --request-rate {load.rate} --num-prompts {load.rate * load.seconds} --num-warmups {connections} --seed {seed}
        --percentile-metrics ttft,e2el --metric-percentiles 50,99 --disable-tqdm
        --save-result --result-filename result.json""".split(),
        *("--tokenizer", server_path("model")),
    ]


def _read_vllm(folder, _):
    result = _load_json(folder / "result.json")
    names = {"ttft": "ttft", "e2e": "e2el"}
    latency_ms = {ours: {p: result[f"{p}_{theirs}_ms"] for p in ("p50", "p99")} for ours, theirs in names.items()}
    return StageMetrics(result["completed"], result["failed"], latency_ms)


def _aiperf(load, url, folder, seed):
    return [
        environment("aiperf", "aiperf==0.13.0") / "aiperf",
        *f"""profile --url {url} --model referee --endpoint-type chat --streaming --random-seed {seed}
        --isl {load.prompt_tokens} --osl {load.output_tokens} --request-rate {load.rate} --arrival-pattern poisson
        --request-count {load.rate * load.seconds} --warmup-duration {load.warmup_s}
        --workers-max 1 --record-processors 1 --use-server-token-count --export-level summary
        --no-gpu-telemetry --no-server-metrics --ui none --artifact-dir out""".split(),
        *("--tokenizer", server_path("model")),
    ]


def _read_aiperf(folder, _):
    result = _load_json(folder / "out/profile_export_aiperf.json")
    names = {"ttft": "time_to_first_token", "e2e": "request_latency"}
    latency_ms = {ours: {p: result[theirs][p] for p in ("p50", "p99")} for ours, theirs in names.items()}
    failed = result.get("error_request_count", {"avg": 0})["avg"]
    return StageMetrics(int(result["request_count"]["avg"]), int(failed), latency_ms)


def _guidellm(load, url, folder, seed):
    return [
        *("env", "GUIDELLM__MAX_WORKER_PROCESSES=1"),
        environment("guidellm", "guidellm[perf]==0.8.1", "torch==2.13.0") / "guidellm",
        *f"""run --backend kind=openai_http,target={url},model=referee,http2=false --seed kind=static,value={seed}
        --profile kind=poisson,rate={load.rate},warmup={load.warmup_s}
        --constraint kind=max_duration,seconds={load.warmup_s + load.seconds}
        --data kind=json_file,path={_prompts(load, folder)}
        --metrics kind=generative,sample_size=0 --output kind=json,path=result.json --disable-console""".split(),
        *("--tokenizer", f"kind=huggingface_auto,model={server_path('model')}"),
    ]


def _prompts(load, folder):
    """A file of prompts, which spares GuideLLM from tokenizing synthetic ones while it measures."""
    row = {"prompt": " word" * load.prompt_tokens, "output_tokens_count": load.output_tokens}
    (folder / "prompts.jsonl").write_text(f"{json.dumps(row)}\n" * 2 * load.rate * (load.warmup_s + load.seconds))
    return "prompts.jsonl"


def _read_guidellm(folder, _):
    metrics = _load_json(folder / "result.json")["benchmarks"][0]["metrics"]
    names = {"ttft": ("time_to_first_token_ms", 1), "e2e": ("request_latency", 1000)}
    latency_ms = {
        ours: {p: metrics[theirs]["successful"]["percentiles"][p] * to_ms for p in ("p50", "p99")}
        for ours, (theirs, to_ms) in names.items()
    }
    return StageMetrics(metrics["request_totals"]["successful"], metrics["request_totals"]["errored"], latency_ms)


def _inference_perf(load, url, folder, seed):
    prompts = {"num_groups": 1, "num_prompts_per_group": 100, "system_prompt_len": 1}
    prompts |= {"question_len": load.prompt_tokens - 1, "output_len": load.output_tokens}
    config = {
        "api": {"type": "completion", "streaming": True},
        "server": {"type": "vllm", "base_url": url, "model_name": "referee"},
        "tokenizer": {"pretrained_model_name_or_path": server_path("model")},
        # This generator makes its prompts beforehand; the random one tokenizes each while it measures.
        "data": {"type": "shared_prefix", "shared_prefix": prompts},
        "load": {
            "type": "poisson",
            "stages": [{"rate": load.rate, "duration": seconds} for seconds in (load.warmup_s, load.seconds)],
            "interval": 0,
            "num_workers": 1,
            "worker_max_concurrency": 2500,
            "base_seed": seed,
        },
        "report": {"request_lifecycle": {"summary": False, "per_adapter": False, "use_server_output_tokens": True}},
        "storage": {"local_storage": {"path": "out"}},
    }
    (folder / "config.yaml").write_text(json.dumps(config))
    program = environment("inference-perf", "inference-perf==0.7.0", python="3.12") / "inference-perf"
    return [program, "--config_file", "config.yaml", "--log-level", "WARNING"]


def _read_inference_perf(folder, _):
    result = _load_json(folder / "out/stage_1_lifecycle_metrics.json")
    latency_s = result["successes"]["latency"]
    latency_ms = {
        ours: {"p50": 1000 * latency_s[theirs]["median"], "p99": 1000 * latency_s[theirs]["p99"]}
        for ours, theirs in {"ttft": "time_to_first_token", "e2e": "request_latency"}.items()
    }
    return StageMetrics(result["successes"]["count"], result["failures"]["count"], latency_ms)


PEERS = {
    "vllm-rs": Tool("vLLM 0.36 `bench serve`, Rust", partial(_vllm, "vllm-rs"), _read_vllm),
    "vllm": Tool("vLLM 0.36 `bench serve`, Python", partial(_vllm, "vllm"), _read_vllm),
    "aiperf": Tool("AIPerf 0.13", _aiperf, _read_aiperf),
    "inference-perf": Tool("inference-perf 0.7", _inference_perf, _read_inference_perf),
    "guidellm": Tool("GuideLLM 0.8", _guidellm, _read_guidellm, "inverted_cdf"),
}
