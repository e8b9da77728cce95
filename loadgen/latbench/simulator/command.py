"""`latbench simulate`."""

import math
import time
from dataclasses import astuple
from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

from latbench.simulator.batching import Hardware
from latbench.simulator.settings import Imitated, Settings, Task


def simulate(
    host: Annotated[str, Option(help="Address to listen on. Use 0.0.0.0 in a pod.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free port. The URL is printed.")] = 8000,
    model: Annotated[list[str] | None, Option(help="Served name; repeat for more.", show_default="simulated")] = None,
    engine: Annotated[Imitated, Option(help="Whose metrics and streams to imitate.")] = Settings.engine,
    task: Annotated[Task, Option(help="The kind of model, which decides the APIs that it has.")] = Settings.task,
    dimensions: Annotated[int, Option(min=1, max=16_384, help="Size of an embedding.")] = Settings.dimensions,
    max_images: Annotated[int, Option(min=0, help="Most images in a prompt; 0 is text-only.")] = Settings.max_images,
    step_ms: Annotated[float, Option(min=0, help="Fixed time of an engine step.")] = Hardware.step_ms,
    sequence_ms: Annotated[float, Option(min=0, help="Added to a step for each sequence.")] = Hardware.sequence_ms,
    prefill_token_ms: Annotated[
        float, Option(min=0, help="Added to a step for each prompt token.")
    ] = Hardware.prefill_token_ms,
    prefill_ms: Annotated[float, Option(min=0, help="Added to a step that computes a prompt.")] = Hardware.prefill_ms,
    context_token_ms: Annotated[
        float, Option(min=0, help="Added to a step for each token of its sequences' contexts.")
    ] = Hardware.context_token_ms,
    graph_size: Annotated[
        int, Option(min=1, help="A step's sequences are rounded up to a multiple of this, as by CUDA graphs.")
    ] = Hardware.graph_size,
    slowdown: Annotated[float, Option(min=0, help="Multiplies every step's time.")] = Hardware.slowdown,
    max_num_seqs: Annotated[int, Option(min=1, help="Largest batch; the rest queue.")] = Hardware.max_num_seqs,
    max_num_batched_tokens: Annotated[
        int, Option(min=1, help="Most tokens in a step. Raised to --max-num-seqs where that is more.")
    ] = Hardware.max_num_batched_tokens,
    kv_tokens: Annotated[int, Option(min=2, help="Size of the KV cache.")] = Hardware.kv_tokens,
    max_model_len: Annotated[
        int, Option(min=2, max=1 << 20, help="Context length. Cut to --kv-tokens where that is less.")
    ] = Settings.max_model_len,
    prefix_caching: Annotated[bool, Option(help="Reuse the blocks of earlier prompts.")] = Settings.prefix_caching,
    draft_tokens: Annotated[int, Option(min=0, help="Speculated tokens a step.")] = Hardware.draft_tokens,
    acceptance: Annotated[float, Option(min=0, max=1, help="Share of draft tokens kept.")] = Hardware.acceptance,
    reasoning_tokens: Annotated[
        int, Option(min=0, help="Tokens of reasoning before a chat's answer.")
    ] = Settings.reasoning_tokens,
    error_rate: Annotated[float, Option(min=0, max=1, help="Share of requests that get a 500.")] = Settings.error_rate,
    api_key: Annotated[str | None, Option(help="Bearer token that /v1 requires.")] = None,
    tls_cert: Annotated[Path | None, Option(exists=True, help="Serve HTTPS with this PEM certificate.")] = None,
    tls_key: Annotated[Path | None, Option(exists=True, help="Its key, if in another file.")] = None,
    startup_delay_s: Annotated[float, Option(min=0, help="Wait before listening, like a model that loads.")] = 0,
    old_metric_names: Annotated[bool, Option("--old-metric-names", help="Name metrics as vLLM 0.9.1 did.")] = False,
) -> None:
    """Serve a simulated vLLM or SGLang. It needs no GPU, and its figures describe none."""
    # Imported here, so that `latbench --help` stays fast.
    import asyncio
    import ssl

    from latbench.simulator.server import serve

    hardware = Hardware(
        step_ms=step_ms,
        sequence_ms=sequence_ms,
        prefill_token_ms=prefill_token_ms,
        slowdown=slowdown,
        max_num_seqs=max_num_seqs,
        kv_tokens=kv_tokens,
        draft_tokens=draft_tokens,
        acceptance=acceptance,
        max_num_batched_tokens=max_num_batched_tokens,
        graph_size=graph_size,
        context_token_ms=context_token_ms,
        prefill_ms=prefill_ms,
    )
    settings = Settings(
        engine=engine,
        task=task,
        dimensions=dimensions,
        max_images=max_images,
        models=tuple(model or Settings.models),
        max_model_len=min(max_model_len, kv_tokens),
        prefix_caching=prefix_caching,
        reasoning_tokens=reasoning_tokens,
        error_rate=error_rate,
        api_key=api_key,
        old_metric_names=old_metric_names,
    )
    if not all(map(math.isfinite, (*astuple(hardware), error_rate, startup_delay_s))):
        raise BadParameter("times, factors and shares must be finite numbers")
    tls = None
    if tls_cert or tls_key:
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            tls.load_cert_chain(tls_cert or "", tls_key)
        except OSError as error:
            raise BadParameter(f"give a PEM certificate and its key ({error})", param_hint="--tls-cert") from None
    time.sleep(startup_delay_s)
    try:
        asyncio.run(serve(hardware, settings, host, port, tls))
    except OSError as error:
        raise BadParameter(f"cannot listen there ({error}); choose another", param_hint="--host or --port") from None
