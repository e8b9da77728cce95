"""Sends a workload's largest batch and its largest images once, so that a refusal comes before any load."""

import secrets

from msgspec.structs import replace

from latbench.datasets.rows import DEFAULT_OUTPUT_TOKENS
from latbench.errors import BadInput, CannotMeasure
from latbench.plan.batches import batch_of
from latbench.plan.commands import ImagePlan, RequestTemplate, WorkerConfig
from latbench.plan.images import image_url, with_images
from latbench.plan.input_data import InputData, long_prompt_tokens
from latbench.plan.lengths import median_of
from latbench.plan.requests import Request
from latbench.protocol.calibration import FIRST_PROBE_WORDS
from latbench.protocol.negotiation import error_of
from latbench.reasons import FaultReason
from latbench.runner.preflight import Preflight
from latbench.runner.stored_history import check_stored_history

_MAX_TEXT_ERROR_TOKENS = 2
_NO_IMAGES_ADVICE = "remove workload.images, or measure a model that takes them"


class PayloadChecks:
    def __init__(self, preflight: Preflight, input_data: InputData, context_tokens: dict[str, int | None]) -> None:
        self._preflight, self._input_data, self._context_tokens = preflight, input_data, context_tokens
        self._checked: list[RequestTemplate] = []

    def check(self, template: RequestTemplate) -> None:
        if template in self._checked:
            return
        self._checked.append(template)
        if template.batch_sizes:
            self._check_batch(template)
        if template.images:
            self._check_images(template, template.images)
        if template.stored_history:
            check_stored_history(self._preflight, template)

    def _check_batch(self, template: RequestTemplate) -> None:
        count = max(template.batch_sizes)
        if count == 1:
            return
        lengths = [median_of(template.prompt_tokens)] if template.prompt_tokens else None
        largest, worker_config = (
            replace(template, batch_sizes=[count]),
            WorkerConfig(0, 1, self._input_data.rows, False),
        )

        def request() -> Request:
            messages, _ = batch_of(largest, lengths, 0, secrets.randbits(36), worker_config)
            return Request(template, messages, 0, inputs=count)

        reply = self._preflight.send_until_not_busy(request)
        if reply.error:
            advice = (
                f"the server took one input and failed on a batch of {count:,}; lower batchSize, or raise its limit"
            )
            raise self._preflight.refusal(reply, advice, FaultReason.PREFLIGHT_FAILED)

    def _check_images(self, template: RequestTemplate, plan: ImagePlan) -> None:
        model, heights = template.body["model"], plan.heights or plan.widths
        smallest, largest = (1, min(plan.widths), min(heights)), (max(plan.counts), max(plan.widths), max(heights))
        advice = f"{model} took text and refused an image; {_NO_IMAGES_ADVICE}"
        tokens = self._image_tokens(template, *smallest, advice)
        described = "{} images of {}x{} pixels".format(*largest)
        if largest != smallest:
            advice = (
                f"{model} took one image and refused {described}; lower the count or size in workload.images,"
                " or raise the server's limit (--limit-mm-per-prompt for vLLM)"
            )
            tokens = self._image_tokens(template, *largest, advice)
        context_tokens = self._context_tokens.get(model)
        reply_tokens = max(template.output_tokens or [DEFAULT_OUTPUT_TOKENS])
        total = tokens + long_prompt_tokens(template, self._input_data) + reply_tokens
        if context_tokens and total > context_tokens:
            raise BadInput(
                f"{described} take {tokens:,} tokens, so prompt and reply can reach {total:,}, but the context of"
                f" {model} is {context_tokens:,}; lower the count or size in workload.images, or promptTokens"
            )

    def _image_tokens(self, template: RequestTemplate, count: int, width: int, height: int, advice: str) -> int:
        """What the images add to a prompt, or 0 if the server counts no tokens."""

        def request() -> Request:
            probe = self._preflight.probe(template.body)
            urls = [image_url(secrets.randbits(48), width, height) for _ in range(count)]
            probe.messages, probe.images = with_images(probe.messages, urls), count
            return probe

        reply = self._preflight.send_until_not_busy(request)
        if error_of(reply):
            raise self._preflight.refusal(reply, advice, FaultReason.IMAGES_REFUSED)
        if not (reply.usage and reply.usage.prompt_tokens):
            return 0
        calibration = template.calibration
        text_tokens = calibration.overhead_tokens + calibration.tokens_per_word * FIRST_PROBE_WORDS
        added = round(reply.usage.prompt_tokens - text_tokens)
        if added <= _MAX_TEXT_ERROR_TOKENS * count:
            raise CannotMeasure(
                FaultReason.IMAGES_REFUSED,
                f"{template.body['model']} ignores images: it counted {reply.usage.prompt_tokens} tokens for a prompt"
                f" with them, and {text_tokens:.0f} without; {_NO_IMAGES_ADVICE}",
            )
        return added
