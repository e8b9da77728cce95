"""A vLLM worker that loads no weights: each step sleeps, then emits scripted tokens.

The SCRIPTED_* variables set a step's time; ../README.md has the formula.
A prompt holding [[say:TEXT]] is answered with TEXT and then end-of-sequence;
"(:" and ":)" in TEXT become angle brackets, so that parsers find no tags in the prompt.
A prompt holding [[crash]] kills the engine after five output tokens.
Any other prompt is answered with an endless loop of plain words.
"""

import math
import os
import re
import time

import torch
from transformers import AutoTokenizer
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

STEP_MS = float(os.environ.get("SCRIPTED_STEP_MS", "20"))
TOKEN_MS = float(os.environ.get("SCRIPTED_TOKEN_MS", "0.2"))
KV_TOKENS = int(os.environ.get("SCRIPTED_KV_TOKENS", "65536"))
SEQUENCE_MS = float(os.environ.get("SCRIPTED_SEQUENCE_MS", "0"))
GRAPH_SIZE = int(os.environ.get("SCRIPTED_GRAPH_SIZE", "1"))
CONTEXT_TOKEN_MS = float(os.environ.get("SCRIPTED_CONTEXT_TOKEN_MS", "0"))
PREFILL_MS = float(os.environ.get("SCRIPTED_PREFILL_MS", "0"))


def step_ms(tokens, sequences, context_tokens):
    padded_sequences = math.ceil(sequences / GRAPH_SIZE) * GRAPH_SIZE
    batch_ms = TOKEN_MS * tokens + SEQUENCE_MS * padded_sequences + CONTEXT_TOKEN_MS * context_tokens
    return STEP_MS + batch_ms + (PREFILL_MS if tokens > sequences else 0)


class ScriptedWorker(WorkerBase):
    def init_device(self):
        self.device = torch.device("cpu")
        self.requests = {}

    def load_model(self, **_):
        self.tok = AutoTokenizer.from_pretrained(self.model_config.tokenizer)
        self.filler = self._encode(" the quick brown fox jumps over the lazy dog")

    def _encode(self, text):
        return self.tok.encode(text, add_special_tokens=False)

    def _spec(self):
        return AttentionSpec(
            block_size=self.cache_config.block_size, num_kv_heads=1, head_size=64, dtype=torch.bfloat16
        )

    def get_kv_cache_layer_configs(self):
        return {"model.layers.0.attn": FullAttentionManager.layer_config(self._spec())}

    def get_supported_kv_cache_layouts(self):
        return ["LBNHC"]

    def determine_available_memory(self):
        return KV_TOKENS // self.cache_config.block_size * self._spec().page_size_bytes

    def initialize_from_config(self, kv_cache_config):
        pass

    def compile_or_warm_up_model(self):
        return CompilationTimes(0.0, 0.0)

    def get_supported_tasks(self):
        return ("generate",)

    def reset_encoder_cache(self):
        pass

    def probe_forward(self):
        return None

    def execute_model(self, step):
        start = time.perf_counter()
        for req_id in step.finished_req_ids:
            self.requests.pop(req_id, None)
        for new in step.scheduled_new_reqs:
            text = self.tok.decode(new.prompt_token_ids)
            say = re.search(r"\[\[say:(.*)\]\]", text, re.S)
            self.requests[new.req_id] = {
                "prompt": len(new.prompt_token_ids),
                "known": len(new.prefill_token_ids),
                "done": new.num_computed_tokens,
                "script": [*self._encode(say[1].replace("(:", "<").replace(":)", ">")), self.tok.eos_token_id]
                if say
                else [],
                "crash": "[[crash]]" in text,
            }
        ids, sampled = list(step.num_scheduled_tokens), []
        context_tokens = sum(self.requests[req_id]["done"] for req_id in ids)
        for req_id in ids:
            r = self.requests[req_id]
            r["done"] += step.num_scheduled_tokens[req_id]
            if r["done"] < r["known"]:
                sampled.append([])
                continue
            n = r["known"] - r["prompt"]
            if r["crash"] and n == 5:
                raise RuntimeError("scripted engine failure")
            r["known"] += 1
            sampled.append([r["script"][n] if n < len(r["script"]) else self.filler[n % len(self.filler)]])
        if ids:
            due = start + step_ms(step.total_num_scheduled_tokens, len(ids), context_tokens) / 1000
            time.sleep(max(0.0, due - time.perf_counter()))
        return ModelRunnerOutput(req_ids=ids, sampled_token_ids=sampled)
