"""Shows a capacity search, a what-if answer and the gate, on simulators. The one argument is the output folder."""

import shlex
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

LATBENCH = [sys.executable, "-m", "latbench"]
HERE = Path(__file__).parent
SIMULATORS = {
    "small": "--slowdown 3 --max-num-seqs 2",
    "large": "--slowdown 2 --max-num-seqs 7",
    "large, slowed": "--slowdown 4 --max-num-seqs 7",
}
SMALL_URL, LARGE_URL = '"http://127.0.0.1:8001"', '"http://127.0.0.1:8002"'
"""As the manifests write them. The simulators listen on free ports instead."""


def start(stack: ExitStack, *arguments: str, **pipes: int | None) -> subprocess.Popen[str]:
    process = stack.enter_context(subprocess.Popen([*LATBENCH, *arguments], text=True, **pipes))
    stack.callback(process.terminate)
    return process


def latbench(*arguments: str | Path, quiet: bool = False) -> int:
    """Prints the command and runs it. An exit code of 0 or 1 is a verdict, and any other ends the demo."""
    words = list(map(str, arguments))
    print(f"$ latbench {shlex.join(words)}{' > /dev/null 2>&1' if quiet else ''}", flush=True)
    with ExitStack() as stack:
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT} if quiet else {}
        process = start(stack, *words, **pipes)
        printed, _ = process.communicate()
    if process.returncode not in (0, 1):
        print(printed or "", end="")
        sys.exit(process.returncode)
    return process.returncode


def write_manifest(example: str, path: Path, small: str, large: str) -> Path:
    text = (HERE / example).read_text(encoding="utf-8")
    path.write_text(text.replace(SMALL_URL, small).replace(LARGE_URL, large), encoding="utf-8")
    return path


def heading(text: str) -> None:
    print(f"\n== {text}\n", flush=True)


def main(output: str = "results/demo") -> None:
    folder = Path(output)
    folder.mkdir(parents=True, exist_ok=True)
    print("This takes about a minute. The servers are simulated and the prices made up, so no figure describes a GPU.")
    with ExitStack() as stack:
        simulators = [
            start(stack, "simulate", "--port", "0", *flags.split(), stdout=subprocess.PIPE)
            for flags in SIMULATORS.values()
        ]
        announcements = [simulator.stdout.readline() for simulator in simulators]
        if not all(announcements):
            sys.exit("A simulator did not start.")
        small, large, slowed = (announcement.split()[-1] for announcement in announcements)

        heading("1 of 3. Which pool is the cheapest for 200 requests/s? A search finds the capacity of each.")
        latbench("run", write_manifest("demo.yaml", folder / "pools.yaml", small, large), "--output", folder)

        heading("2 of 3. What if the demand were 3 requests/s? The answer needs no new load.")
        latbench("plan", folder, "--demand", "3")

        heading("3 of 3. Did a change slow the server? It is measured before and after its speed is halved.")
        for name, url in (("before", large), ("after", slowed)):
            manifest = write_manifest("demo-gate.yaml", folder / f"{name}.yaml", small, url)
            latbench("run", manifest, "--output", folder / name, quiet=True)
    has_failed = latbench("compare", folder / "before", folder / "after", "--output", folder / "gate", quiet=True)
    latbench("show", folder / "gate")
    if not has_failed:
        sys.exit("The gate did not see the slowdown, so this machine is too busy. Run the demo again.")
    print("\nThe gate failed the slower server, as it should. Open the reports in a browser:")
    print(f"  The pools:    {(folder / 'report.html').resolve().as_uri()}")
    print(f"  The slowdown: {(folder / 'gate/report.html').resolve().as_uri()}")


if __name__ == "__main__":
    for ending in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, lambda number, _frame: sys.exit(128 + number))
    main(*sys.argv[1:])
