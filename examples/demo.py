"""Runs demo.yaml against three simulators on free ports. The one argument, if any, is the output folder."""

import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

LATBENCH = [sys.executable, "-m", "latbench"]
POOLS = {
    "http://127.0.0.1:8001": "--slowdown 2.2 --kv-tokens 2600",
    "http://127.0.0.1:8002": "--slowdown 1.5 --kv-tokens 2600",
    "http://127.0.0.1:8003": "--slowdown 0.9",
}


def start(stack: ExitStack, *arguments: str, **pipes: int) -> subprocess.Popen[str]:
    process = stack.enter_context(subprocess.Popen([*LATBENCH, *arguments], text=True, **pipes))
    stack.callback(process.terminate)
    return process


def main(output: str = "results/demo") -> int:
    manifest = Path(__file__).with_suffix(".yaml").read_text()
    with ExitStack() as stack:
        simulators = {
            url: start(stack, "simulate", "--port", "0", *flags.split(), stdout=subprocess.PIPE)
            for url, flags in POOLS.items()
        }
        for url, simulator in simulators.items():
            if not (announcement := simulator.stdout.readline()):
                return 3
            manifest = manifest.replace(f'"{url}"', announcement.split()[-1])
        run = start(stack, "run", "-", "--output", output, stdin=subprocess.PIPE)
        run.communicate(manifest)
    if run.returncode in (0, 1):
        print(f"\nOpen {Path(output, 'report.html').resolve().as_uri()}")
    return run.returncode


if __name__ == "__main__":
    for ending in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, lambda number, _frame: sys.exit(128 + number))
    sys.exit(main(*sys.argv[1:]))
