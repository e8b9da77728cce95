import json
import subprocess
from pathlib import Path

import pytest
import yaml

from latbench.engines import SGLANG, VLLM
from latbench.manifest.reader import parse_spec
from latbench.tuning.candidates import candidates_of, with_settings
from latbench_operator.manifests.servers import server_pods
from latbench_operator.names import ChildNames
from support.control_plane import ROOT, render
from support.servers import server_path

PARSE_VLLM = """
import json, sys
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser

parser, serve = FlexibleArgumentParser(), ServeSubcommand()
serve.subparser_init(parser.add_subparsers(dest="subparser"))
parsed = [parser.parse_args(line) for line in json.load(sys.stdin)]
for args in parsed:
    serve.validate(args)
print(json.dumps([[args.model_tag, args.tensor_parallel_size, args.port] for args in parsed]))
"""
PARSE_SGLANG = """
import argparse, json, sys
import sglang_on_cpu
from sglang.cli.serve import _normalize_positional_model_path
from sglang.srt.server_args import ServerArgs

parser = argparse.ArgumentParser()
ServerArgs.add_cli_args(parser)
parsed = [parser.parse_args(_normalize_positional_model_path(line[1:])[0]) for line in json.load(sys.stdin)]
assert all(args.enable_metrics and args.host == "0.0.0.0" for args in parsed)
print(json.dumps([[args.model_path, args.tp_size, args.port] for args in parsed]))
"""


@pytest.mark.timeout(1200)  # it may have to install the engine
@pytest.mark.parametrize(("engine", "program"), [(VLLM, PARSE_VLLM), (SGLANG, PARSE_SGLANG)], ids=["vLLM", "SGLang"])
def test_the_engines_own_parser_accepts_every_example_and_the_flags_that_advice_names(engine, program):
    name, flags = engine.launch.name, engine.flags
    memory_flag, cache_type = flags.kv_cache.split(", ")
    advised = [f"{flags.batch_size}=8", f"{flags.batch_tokens}=512", f"{memory_flag}=0.9", *cache_type.split()]
    four = {"pools": {"four": {"engine": name, "gpus": 4, "args": advised, "tune": {}}}}
    examples = [path for path in (ROOT / "charts/latbench-compare/examples").iterdir() if path.stem != "simulated"]
    lines, expected = [], []
    for values in [*(yaml.safe_load(path.read_text()) for path in examples), four]:
        _, benchmark = render("latbench-compare", values)
        benchmark["metadata"]["uid"], benchmark["spec"]["run"] = "uid", 1
        spec = parse_spec(benchmark["spec"])
        for target in spec.targets:
            own = getattr(target, name)
            for server in [with_settings(own, settings) for settings in candidates_of(own)] if own else []:
                pod, *_ = server_pods(ChildNames(benchmark, target.name), spec, server, None)
                [container] = pod["spec"]["containers"]
                lines.append(container["command"][1:] + container["args"])
                expected.append([server.model, server.gpus or 1, container["ports"][0]["containerPort"]])
    python = Path(server_path(name)).with_name("python")
    done = subprocess.run(
        [python, "-c", program], input=json.dumps(lines), capture_output=True, text=True, cwd=ROOT / "tests/servers"
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout.splitlines()[-1]) == expected
