"""The servers to measure, and how to reach them."""

from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, ValidationInfo, field_validator, model_validator

from latbench.engines import LAUNCHES
from latbench.redaction import masked_prose, masked_value
from latbench.spec.base import KeyRef, Model, Name, ObjectName, exactly_one, is_new, needs
from latbench.spec.managed import ManagedServer, Sglang, Vllm, description_of
from latbench.spec.workload import RESERVED_HEADERS, ExtraBody, ModelName

Port = Annotated[int, Field(ge=1, le=65535)]
Variable = Annotated[str, Field(max_length=128, pattern="^[A-Za-z_][A-Za-z0-9_]*$")]
Money = Annotated[float, Field(ge=0, le=1e6)]
Labels = Annotated[dict[str, str], Field(min_length=1, max_length=16)]


class InCluster(Model):
    """A server in the benchmark's namespace."""

    name: ObjectName
    """The object's name."""
    port: Port | None = None
    """The port of the API. Default: the only port, or the one named http, or 8000, or a pod's --port."""
    scheme: Literal["http", "https"] = "http"
    """https if the server uses TLS."""


class Credential(Model):
    """A secret value, which is kept outside the manifest."""

    rules = (exactly_one("secret_key_ref", "env"),)
    secret_key_ref: KeyRef | None = None
    """The Secret that holds it. In a cluster only."""
    env: Variable | None = None
    """The environment variable that holds it. For `latbench run` only."""


class Header(Model):
    """An HTTP header sent with every request."""

    rules = (exactly_one("value", "value_from"),)
    name: Annotated[str, Field(max_length=128, pattern="^[-A-Za-z0-9_.]+$")]
    """The header's name."""
    value: Annotated[str, Field(max_length=4096, pattern="^[ -~]*$")] | None = None
    """Its value, in printable ASCII. It is stored with the result, so use valueFrom for a secret."""
    value_from: Credential | None = None
    """Where its secret value is kept."""

    @field_validator("name")
    @classmethod
    def _refuse_reserved_name(cls, name: str) -> str:
        if name.lower() in RESERVED_HEADERS:
            raise ValueError(f"latbench sets the header {name} itself; remove it")
        return name

    @model_validator(mode="after")
    def _refuse_literal_secret(self, info: ValidationInfo) -> Self:
        if is_new(info) and self.value and masked_value(self.name, self.value) != self.value:
            raise ValueError(f"the value of {self.name} would be stored with the result; use valueFrom, or apiKey")
        return self


class CertificateAuthority(Model):
    """PEM certificates that the server's certificate is verified against, in place of the system's."""

    rules = (exactly_one("config_map_key_ref", "secret_key_ref", "path"),)
    config_map_key_ref: KeyRef | None = None
    """The ConfigMap that holds them. In a cluster only."""
    secret_key_ref: KeyRef | None = None
    """The Secret that holds them. In a cluster only."""
    path: Annotated[str, Field(max_length=4096)] | None = None
    """The file that holds them, relative to the manifest. For `latbench run` only."""


class Price(Model):
    """What the target costs, in any one currency. The parts that are set add up."""

    rules = (needs("per_million_cached_input_tokens", "per_million_input_tokens"),)
    per_gpu_hour: Money | None = None
    """The price of one GPU for one hour."""
    gpus: Annotated[int, Field(ge=1, le=4096)] | None = None
    """The GPUs behind the target, over all replicas. Default: what its pods request, or else 1."""
    per_million_input_tokens: Money | None = None
    """The price of a million prompt tokens."""
    per_million_cached_input_tokens: Money | None = None
    """The price of a million prompt tokens that replies report as cached. Default: that of other prompt tokens."""
    per_million_output_tokens: Money | None = None
    """The price of a million generated tokens."""
    per_request: Money | None = None
    """The price of one request."""

    def per_million_prompt_tokens(self, cached_share: float) -> float:
        uncached, cached = self.per_million_input_tokens or 0, self.per_million_cached_input_tokens
        return uncached if cached is None else uncached + (cached - uncached) * cached_share


class Roles(Model):
    """The pods of split serving, in which one pod reads a request's prompt and another writes its reply."""

    prefill: Labels
    """Labels of the pods that read prompts."""
    decode: Labels
    """Labels of the pods that write replies."""


class Target(Model):
    """A server with an OpenAI-compatible API."""

    rules = (
        exactly_one("service", "deployment", "url", *LAUNCHES),
        needs("pod_selector", "url", "service"),
        needs("roles", "url", "service"),
    )
    name: Name
    """The target's name in results."""
    service: InCluster | None = None
    """A Service, reached through its cluster address as other clients reach it."""
    deployment: InCluster | None = None
    """A Deployment. Requests go straight to its ready pods, and are spread evenly over them."""
    url: Annotated[str, Field(max_length=2048, pattern="^https?://[!-~]+$")] | None = None
    """A gateway, router or hosted API, with or without /v1. A path prefix and a query string are kept."""
    vllm: Vllm | None = Field(default=None, description=description_of("A vLLM", Vllm.launch))
    sglang: Sglang | None = Field(default=None, description=description_of("An SGLang", Sglang.launch))
    pod_selector: Labels | None = None
    """Labels of the model's pods, where url or service is a gateway. Metrics and the GPU count come from these."""
    roles: Roles | None = None
    """Which pods prefill and which decode. Without podSelector, it also selects them.

    Default: what the labels of llm-d, Dynamo or production-stack say.
    """
    model: ModelName | None = None
    """The model to ask for. Default: the one model that the server lists."""
    api_key: Credential | None = None
    """The API key. It is sent as a bearer token."""
    headers: Annotated[list[Header], Field(max_length=16)] | None = None
    """More HTTP headers to send with every request."""
    ca: CertificateAuthority | None = None
    """A private certificate authority. TLS is always verified."""
    extra_body: ExtraBody | None = None
    """Fields added to each request to this target. They override those of the workload."""
    price: Price | None = None
    """What the target costs."""

    @property
    def managed(self) -> ManagedServer | None:
        """The server that the operator starts for this target, or None if the target is already running."""
        return next((server for name in LAUNCHES if (server := getattr(self, name))), None)

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str | None, info: ValidationInfo) -> str | None:
        if url is None:
            return None
        parts = urlsplit(url)
        if is_new(info) and (parts.username is not None or masked_prose(url) != url):
            raise ValueError("a password or key in the URL would be stored with the result; use apiKey or headers")
        try:
            is_address = parts.hostname and parts.port != 0
        except ValueError:  # Python's message would quote the port, which may be the start of a password.
            is_address = False
        if not is_address:
            raise ValueError("write a URL such as https://llm.example.com/v1")
        return url
