"""Until manifests/servers.py imports spec.managed."""

from latbench.spec.managed import ManagedServer

Vllm = ManagedServer
