"""Simulated servers on a cluster with real nodes."""

import os
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

from prometheus_client.parser import text_string_to_metric_families

from support.cluster import Namespace, until
from support.retries import problem_kinds, retry_if_held_up

# Stages check their own timing against the latency that they measure, so on a busy machine the server must be slow.
SLOW = ("--step-ms=200", "--sequence-ms=0", "--prefill-token-ms=0")
SHORT = {"promptTokens": 50, "outputTokens": 5}


def shell(*command, text=None):
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    assert not done.returncode, done.stderr
    return done.stdout


def side_by_side(*steps):
    with ThreadPoolExecutor(len(steps)) as pool:
        return [future.result() for future in [pool.submit(step) for step in steps]]


def service(name, called=None):
    return {"name": called or name, "service": {"name": name}}


def with_image(text):
    return text.replace("latbench:dev", os.environ["E2E_IMAGE"])


class Playground(Namespace):
    def kubectl(self, *args, text=None):
        return shell("kubectl", "-n", self.name, *args, text=text)

    def serve(self, name, *flags):
        """A Deployment and a Service of simulators."""
        container = {
            "name": "vllm",
            "image": os.environ["E2E_IMAGE"],
            "args": ["simulate", "--host=0.0.0.0", *SLOW, *flags],
            "ports": [{"containerPort": 8000}],
            "readinessProbe": {"httpGet": {"path": "/health", "port": 8000}, "periodSeconds": 1, "timeoutSeconds": 20},
        }
        pod = {"metadata": {"labels": {"app": name}}, "spec": {"containers": [container]}}
        self.create("Deployment", name, spec={"selector": {"matchLabels": {"app": name}}, "template": pod})
        self.create("Service", name, spec={"selector": {"app": name}, "ports": [{"port": 8000}]})

    def counted(self, app):
        """The requests, prompt tokens and output tokens that an app's servers say they have handled."""
        totals = Counter()
        for pod in self.find("Pod", f"app={app}"):
            path = f"/api/v1/namespaces/{self.name}/pods/{pod['metadata']['name']}:8000/proxy/metrics"
            for family in text_string_to_metric_families(self.kubectl("get", "--raw", path)):
                for sample in family.samples:
                    totals[sample.name] += sample.value
        return [totals[f"vllm:{name}_total"] for name in ("request_success", "prompt_tokens", "generation_tokens")]

    def voiding_kinds(self, name):
        """The kinds of problem in a finished benchmark, unless it is valid. A valid search may have invalid probes."""
        result = self.result(name).stored()
        return set() if result["verdict"]["valid"] else problem_kinds(result["targets"])

    def measured(self, name, before_rerun=lambda: None, during_run=lambda: None):
        """The nodes share the host's cores, so a worker can be starved. The run rightly says so, and is repeated."""

        def measure(attempt):
            if attempt > 1:
                before_rerun()
                self.patch("LatencyBenchmark", name, spec={"run": attempt})
            during_run()
            return self.finished(name, timeout_s=200)

        return retry_if_held_up(measure, lambda _: self.voiding_kinds(name))

    def await_scrapes(self, pods):
        """Prometheus takes some seconds to discover a pod."""
        query = quote(f'vllm:num_requests_running{{namespace="{self.name}"}}')
        path = f"/api/v1/namespaces/latbench/services/prometheus:9090/proxy/api/v1/query?query={query}"
        until(lambda: len(self.api.call("GET", path)["data"]["result"]) == pods)

    def measuring(self, name, stage):
        def there(status):
            progress = status["targets"][0].get("progress", {})
            return (progress.get("stage"), progress.get("step")) == (stage, "Measuring")

        return self.when(name, there)

    def emptied(self, name):
        until(
            lambda: not self.find("Pod", f"latbench.dev/benchmark={name}"), explain=lambda: self.kubectl("get", "pods")
        )


def sent(target):
    """The same three counts as latbench has them, preflight and warm-up included."""
    return [
        sum(part[key] for part in target["totals"].values()) for key in ("requests", "promptTokens", "outputTokens")
    ]
