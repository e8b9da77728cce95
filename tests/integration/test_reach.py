import socket
import subprocess
import sys

CHECK = """
import sys
from latbench.runner.connectivity import connectivity_fault
from latbench.protocol.config import ClientConfig
from latbench.plan.commands import CheckConnectivity
print(connectivity_fault(CheckConnectivity(ClientConfig([sys.argv[1]]), [sys.argv[2]]), "it"))
"""


def closed_port():
    (port := socket.socket()).bind(("127.0.0.1", 0))
    return port


def check(service, pod):
    urls = (f"http://127.0.0.1:{port.getsockname()[1]}" for port in (service, pod))
    return subprocess.Popen([sys.executable, "-c", CHECK, *urls], stdout=subprocess.PIPE, text=True)


def test_a_service_whose_routes_lag_behind_its_pods_is_waited_for():
    with closed_port() as service, closed_port() as pod:
        pod.listen()
        checking = check(service, pod)
        pod.accept()[0].close()
        service.listen()
        assert checking.communicate()[0] == "None\n"


def test_a_service_whose_pods_do_not_answer_either_is_not():
    with closed_port() as service, closed_port() as pod:
        assert "Connection refused" in check(service, pod).communicate(timeout=50)[0]
