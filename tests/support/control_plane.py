"""A real etcd and kube-apiserver on loopback, with no root, and the operator on them under the chart's own RBAC."""

import json
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

import trustme
import yaml

from latbench.kube.api import Api, ApiError
from support.cluster import until

ROOT = Path(__file__).parents[2]


@cache
def program(name):
    state = Path(os.environ.get("CLUSTER_DIR", ROOT / ".cache/cluster"))
    command, folder = ("linters", "linters") if name in ("actionlint", "shellcheck") else ("programs", "conda")
    subprocess.run([ROOT / "tests/cluster/cluster.sh", command], check=True)
    return state / "tools" / folder / "bin" / name


def run(name, *args, text=None, env=None):
    """Return what the program prints. Raise with what it complains of."""
    done = subprocess.run([program(name), *map(str, args)], input=text, capture_output=True, text=True, env=env)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return done.stdout


def render(chart, values, release="latbench"):
    args = ("template", release, ROOT / "charts" / chart, "--namespace=latbench", "--kube-version=1.34.3", "--values=-")
    return list(filter(None, yaml.safe_load_all(run("helm", *args, text=json.dumps(values)))))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def process(command, log, env=None):
    with log.open("a") as output, subprocess.Popen(command, stdout=output, stderr=output, env=env) as started:
        try:
            yield started
        finally:
            started.kill()


@contextmanager
def paused(started):
    started.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        started.send_signal(signal.SIGCONT)


class ControlPlane(ExitStack):
    """It has no scheduler, kubelet or garbage collector: tests play those parts."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self._port = folder, free_port()
        self.audit_log = folder / "audit.log"

    def start(self):
        folder, token = self.folder, secrets.token_hex()
        authority = trustme.CA()
        authority.cert_pem.write_to_path(folder / "ca.pem")
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
        (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        rules = [{"level": "Metadata", "userGroups": ["system:serviceaccounts:latbench"]}]
        policy = {"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": rules}
        (folder / "audit.json").write_text(json.dumps(policy))
        etcd, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        self.etcd = etcd
        self._daemon(
            "etcd",
            f"--data-dir={folder}/etcd --unsafe-no-fsync --listen-peer-urls={peer}",
            f"--listen-client-urls={etcd} --advertise-client-urls={etcd}",
        )
        self._daemon(
            "kube-apiserver",
            f"--etcd-servers={etcd} --bind-address=127.0.0.1 --secure-port={self._port}",
            "--advertise-address=127.0.0.1 --endpoint-reconciler-type=none --service-cluster-ip-range=10.96.0.0/16",
            f"--tls-cert-file={folder}/server.pem --tls-private-key-file={folder}/server.pem",
            f"--service-account-key-file={folder}/server.pem --service-account-signing-key-file={folder}/server.pem",
            f"--service-account-issuer=https://test --token-auth-file={folder}/tokens.csv --authorization-mode=RBAC",
            "--enable-admission-plugins=OwnerReferencesPermissionEnforcement",
            f"--audit-policy-file={folder}/audit.json --audit-log-path={self.audit_log} --audit-log-maxsize=9999",
        )
        self.kubeconfig = self._kubeconfig("admin", token)
        self.api = Api.connect(self.kubeconfig)
        until(self._is_up, explain=lambda: (folder / "kube-apiserver.log").read_text()[-2000:])
        self.kubectl("create", "-f", ROOT / "crds")
        self.kubectl("wait", "--for=condition=Established", "crd", "--all")
        self.kubectl("api-resources")  # Renews kubectl's cache, which lacks the new kinds.
        self.kubectl("create", "namespace", "latbench")
        return self

    def _daemon(self, name, *flags):
        words = re.split(" (?=--)", " ".join(flags))
        self.enter_context(process([program(name), *words], self.folder / f"{name}.log"))

    def _is_up(self):
        with suppress(ApiError):
            return self.api.get("Namespace", None, "default") and self.api.get("ClusterRole", None, "view")

    def _kubeconfig(self, user, token):
        cluster = {"server": f"https://127.0.0.1:{self._port}", "certificate-authority": str(self.folder / "ca.pem")}
        content = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": user, "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": user}}],
            "current-context": "test",
        }
        (path := self.folder / f"{user}.kubeconfig").write_text(json.dumps(content))
        return str(path)

    @property
    def env(self):
        """The environment in which a client is this cluster's administrator."""
        return os.environ | {"KUBECONFIG": self.kubeconfig, "KUBECACHEDIR": str(self.folder / "kubectl")}

    def kubectl(self, *args, text=None):
        return run("kubectl", *args, text=text, env=self.env)

    def calls(self, account):
        """What a service account has asked of any object, from the audit log. Its last line may be half written."""
        events = map(json.loads, self.audit_log.read_text().split("\n")[:-1])
        return [event for event in events if event["user"]["username"].endswith(f":{account}") and "objectRef" in event]

    def account(self, namespace, name):
        """A kubeconfig that signs in as a service account."""
        return self._kubeconfig(name, self.kubectl("create", "token", "-n", namespace, name).strip())

    def operator(self, values, release="latbench", settings=None, **env):
        """Install the chart, and return a context in which its container's command runs here."""
        manifests = render("latbench-operator", values, release)
        self.kubectl("apply", "-f", "-", text=yaml.safe_dump_all(manifests))
        [pod] = [body["spec"]["template"]["spec"] for body in manifests if body["kind"] == "Deployment"]
        given = next(item["value"] for item in pod["containers"][0]["env"] if item["name"] == "LATBENCH_SETTINGS")
        env["LATBENCH_SETTINGS"] = json.dumps(json.loads(given) | (settings or {}))
        env["KUBECONFIG"] = self.account("latbench", pod["serviceAccountName"])
        command = [sys.executable, *pod["containers"][0]["command"][1:]]
        return process(command, self.folder / "operator.log", os.environ | env)
