import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from latbench.manifest.reader import parse_spec
from latbench_operator.manifests.server_node import node_needs
from support.servers import server_path

RANDOM_USER = 1000650000
# What vLLM does with the user's name and home folder as it starts. Only root may be able to read the modules.
START = f"""
import os, vllm.envs
from torch._inductor.runtime.cache_dir_utils import cache_dir
os.environ.pop("TORCHINDUCTOR_CACHE_DIR", None)
os.setuid({RANDOM_USER})
cache_dir()
os.makedirs(vllm.envs.VLLM_CACHE_ROOT)
"""


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid(), reason="only root can become another user")
def test_a_managed_servers_variables_let_vllm_make_its_caches_as_a_user_with_no_name():
    def start(**env):
        python = Path(server_path("vllm")).with_name("python")
        return subprocess.run([python, "-c", START], env=env, cwd="/", capture_output=True, text=True)

    [target] = parse_spec({"targets": [{"name": "t", "vllm": {"model": "m"}}]}).targets
    [container] = node_needs(target.managed)["spec"]["containers"]
    env = {variable["name"]: variable["value"] for variable in container["env"]}
    assert env["HOME"] in [mount["mountPath"] for mount in container["volumeMounts"]]
    with tempfile.TemporaryDirectory() as empty_dir:
        os.chmod(empty_dir, 0o777)
        assert "PermissionError" in start(HOME="/", TMPDIR=empty_dir).stderr
        done = start(**env | {"HOME": empty_dir, "TMPDIR": empty_dir})
        assert not done.returncode, done.stderr
