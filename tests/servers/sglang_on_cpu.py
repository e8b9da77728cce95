"""The `sglang` command, on a CPU and without SGLang's compiled kernels. The model runs on plain PyTorch."""

import multiprocessing
import os
import pkgutil
import sys
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

os.environ["SGLANG_USE_CPU_ENGINE"] = "1"
# SGLang would import each of its hundreds of models.
models = Path(find_spec("sglang").origin).parent / "srt/models"
unused = [module.name for module in pkgutil.iter_modules([str(models)]) if module.name != "llama"]
os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(unused)

# These two must see that Triton and torchvision are absent, before the stand-ins exist.
import torch._dynamo  # noqa: E402, F401
from transformers.utils import is_torchvision_available  # noqa: E402

is_torchvision_available()

from sglang._platform_stubs import install_platform_stubs  # noqa: E402

# SGLang has a stand-in for Triton, which it installs only on a Mac.
with (
    mock.patch.object(sys, "platform", "darwin"),
    mock.patch("platform.machine", lambda: "arm64"),
    mock.patch("torch.backends.mps.is_available", lambda: True),
):
    install_platform_stubs()


class StandIns(Loader):
    """Lets SGLang, and no other package, import what it never calls for a text model on a CPU."""

    def find_spec(self, name, path=None, target=None):
        importer = sys._getframe(1)
        while "importlib" in importer.f_code.co_filename:
            importer = importer.f_back
        is_absent = name.partition(".")[0] in ("torchvision", "sgl_kernel")
        is_for_sglang = importer.f_globals["__name__"].startswith("sglang")
        return ModuleSpec(name, self, is_package=True) if is_absent and is_for_sglang else None

    def create_module(self, spec):
        return mock.MagicMock(__name__=spec.name, __path__=[])

    def exec_module(self, module):
        pass


sys.meta_path.append(StandIns())
sys.modules["sglang.srt.multimodal.exact_gpu_image_preprocess"] = mock.MagicMock()
# SGLang's child processes keep the stand-ins only if they are forked.
multiprocessing.set_start_method("fork")
multiprocessing.set_start_method = lambda *_, **__: None

if __name__ == "__main__":
    from sglang.cli.main import main

    main()
