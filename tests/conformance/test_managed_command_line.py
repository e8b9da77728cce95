import json
import subprocess
from pathlib import Path

import yaml

from latbench.manifest.reader import parse_spec
from latbench_operator.manifests.servers import server_pods
from latbench_operator.names import ChildNames
from support.control_plane import ROOT, render
from support.servers import server_path

PARSE = """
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


def test_vllms_own_parser_accepts_the_command_line_of_every_example():
    examples = [path for path in (ROOT / "charts/latbench-compare/examples").iterdir() if path.stem != "simulated"]
    lines, expected = [], []
    for values in [*(yaml.safe_load(path.read_text()) for path in examples), {"pools": {"four": {"gpus": 4}}}]:
        _, benchmark = render("latbench-compare", values)
        benchmark["metadata"]["uid"], benchmark["spec"]["run"] = "uid", 1
        spec = parse_spec(benchmark["spec"])
        for target in spec.targets:
            [pod] = server_pods(ChildNames(benchmark, target.name), spec, target.vllm, None)
            [container] = pod["spec"]["containers"]
            lines.append(container["command"][1:] + container["args"])
            expected.append([target.vllm.model, target.vllm.gpus or 1, container["ports"][0]["containerPort"]])
    python = Path(server_path("vllm")).with_name("python")
    done = subprocess.run([python, "-c", PARSE], input=json.dumps(lines), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout.splitlines()[-1]) == expected
