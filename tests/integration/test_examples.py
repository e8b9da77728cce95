"""Each example for `latbench run`, shortened, against the simulator."""

import os
from pathlib import Path

import pytest
import yaml

from support.runs import finish, start
from support.simulator import simulator

EXAMPLES = Path(__file__).parents[2] / "examples"
MODELS = {"router-mix": ["small", "large"], "self-hosted-or-api": ["small-fast"]}
NAMES = [
    "voice-assistant",
    "classifier-ramp",
    "saturation",
    "long-context-rag",
    "embeddings",
    "rerank",
    "responses-api",
    "messages-api",
    "images",
    *MODELS,
]


@pytest.mark.parametrize("name", NAMES)
def test_an_example_runs(tmp_path, name):
    document = yaml.safe_load((EXAMPLES / f"{name}.yaml").read_text())
    load = document["spec"]["load"]
    load["warmup"] = "0s"
    for stage in load["stages"]:
        stage.pop("duration", None)
        stage["requests"] = 10 if name == "router-mix" else 3
    models = [flag for model in MODELS.get(name, ["any"]) for flag in ("--model", model)]
    with simulator("--slowdown", 0.1, "--max-model-len", 32768, *models) as url:
        for target in document["spec"]["targets"]:
            target["url"] = url
        (manifest := tmp_path / "example.yaml").write_text(yaml.safe_dump(document))
        found = finish(start(manifest, env={**os.environ, "LLM_API_KEY": "unused"}), manifest)
    assert len(found.result["targets"]) == len(document["spec"]["targets"])
    for target in found.result["targets"]:
        assert "error" not in target and len(target["stages"]) >= len(load["stages"])
        assert all(stage["requests"]["succeeded"] == stage["requests"]["planned"] for stage in target["stages"])
