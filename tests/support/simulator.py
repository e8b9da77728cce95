"""The simulator as a subprocess."""

import subprocess
import sys
from collections import Counter
from contextlib import contextmanager

import requests
from prometheus_client.parser import text_string_to_metric_families

COMMAND = [sys.executable, "-m", "latbench", "simulate"]


@contextmanager
def simulator(*flags, env=None):
    """Yield the base URL (without /v1) of a simulator on a free loopback port."""
    command = [*COMMAND, "--port", "0", *map(str, flags)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as process:
        try:
            line = process.stdout.readline()
            assert "://" in line, f"the simulator did not start with {flags}"
            yield line.split()[-1]
        finally:
            process.terminate()


def scrape(url, **options):
    """The server's /metrics by sample name, without `vllm:` and summed over labels."""
    totals = Counter()
    for family in text_string_to_metric_families(requests.get(f"{url}/metrics", timeout=30, **options).text):
        for sample in family.samples:
            totals[sample.name.removeprefix("vllm:")] += sample.value
    return dict(totals)
