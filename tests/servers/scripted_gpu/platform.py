"""The platform half of the plugin. The worker is in worker.py."""

import torch
from vllm.platforms.interface import Platform, PlatformEnum


class ScriptedPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"

    @classmethod
    def get_device_name(cls, device_id=0):
        return "scripted"

    @classmethod
    def get_device_total_memory(cls, device_id=0):
        return 16 << 30

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def is_pin_memory_available(cls):
        return False

    @classmethod
    def manual_seed_all(cls, seed):
        pass

    @classmethod
    def inference_mode(cls):
        return torch.no_grad()

    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.parallel_config.worker_cls = "scripted_gpu.worker.ScriptedWorker"
        vllm_config.scheduler_config.async_scheduling = False
