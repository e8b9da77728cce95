"""The HTTP API of vLLM or SGLang in front of the engine, which it drives in real time."""

import asyncio
import signal
import ssl
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import NamedTuple, TypeVar

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import generate_latest

from latbench import __version__, engines
from latbench.simulator.api_prompts import MessagesBody, ResponsesBody, chat_message
from latbench.simulator.api_replies import MessagesReply, ResponsesReply, messages_error
from latbench.simulator.batching import Engine, Hardware, Request
from latbench.simulator.images import BadImage
from latbench.simulator.metrics import GpuMetrics, VllmMetrics
from latbench.simulator.pooling import EmbeddingsBody, PooledInput, RerankBody
from latbench.simulator.prompts import Body
from latbench.simulator.replies import Json, Reply
from latbench.simulator.settings import Settings
from latbench.simulator.sglang_metrics import SglangMetrics


class _Imitation(NamedTuple):
    name: str
    row: engines.Engine
    metrics: type[VllmMetrics | SglangMetrics]


_IMITATIONS = {
    "vllm": _Imitation(engines.VLLM.name, engines.SIMULATOR, VllmMetrics),
    "sglang": _Imitation(engines.SGLANG.name, engines.SIMULATED_SGLANG, SglangMetrics),
}
MAX_BODY_BYTES = 16 << 20
KEEP_ALIVE_S = 5  # vLLM's
VOCABULARY = 50_000
MAX_STORED_RESPONSES = 20_000
_MESSAGES_PATH = "/v1/messages"
_AnyBody = TypeVar("_AnyBody", Body, ResponsesBody, MessagesBody, EmbeddingsBody, RerankBody)
_AnyReply = TypeVar("_AnyReply", bound=Reply)


class Refusal(Exception):
    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        kind = HTTPStatus(status).phrase.replace(" ", "").removesuffix("Error") + "Error"
        error = {"message": message, "type": kind, "param": param, "code": status}
        self.response = web.json_response({"error": error}, status=status)
        self.messages_response = web.json_response(messages_error(status, message), status=status)


@dataclass(slots=True)
class Client:
    reply: Reply | PooledInput
    stream: asyncio.Transport | None
    heard_s: float | None = None
    done: asyncio.Event = field(default_factory=asyncio.Event)


class Server:
    def __init__(self, hardware: Hardware, settings: Settings) -> None:
        self._settings = settings
        self._engine = Engine(hardware)
        self._imitated = _IMITATIONS[settings.engine]
        self._owner = self._imitated.row.owned_by[0]
        self._metrics = self._imitated.metrics(self._engine, settings)
        self._gpu = GpuMetrics(self._engine)
        self._clients: dict[Request, Client] = {}
        self._arrival = asyncio.Event()
        self._requests = 0
        self._histories: dict[str, list[Json]] = {}
        """The conversation up to each stored response, the oldest first."""

    def application(self) -> web.Application:
        app = web.Application(middlewares=[self._guard], client_max_size=MAX_BODY_BYTES)
        pages: dict[str, Callable[[], web.Response]] = {
            "/health": web.Response,
            f"/{self._imitated.row.version_path}": lambda: web.json_response(
                {"version": f"{self._owner}-{__version__}"}
            ),
            "/v1/models": self._models,
            "/metrics": lambda: web.Response(text=generate_latest(self._metrics).decode()),
            "/dcgm/metrics": lambda: web.Response(text=self._gpu.exposition()),
        }

        async def page(http: web.Request) -> web.Response:
            return pages[http.path]()

        app.add_routes(web.get(path, page) for path in pages)
        handlers_by_task: dict[str, dict[str, Handler]] = {
            "generate": {
                "/v1/chat/completions": self._complete,
                "/v1/completions": self._complete,
                "/v1/responses": self._respond,
                _MESSAGES_PATH: self._create_message,
            },
            "embed": {"/v1/embeddings": self._embed},
            "rerank": {"/v1/rerank": self._rerank},
        }
        for task, handlers in handlers_by_task.items():
            if self._settings.task in (task, "all"):
                app.add_routes(web.post(path, handler) for path, handler in handlers.items())
        app.router.add_post("/tokenize", self._tokenize)
        return app

    async def drive(self) -> None:
        """Steps end on the engine's own timeline, so a late wake-up delays some tokens but never slows the server."""
        while True:
            await self._arrival.wait()
            while self._engine.busy:
                await asyncio.sleep(self._engine.begin_step() - time.monotonic())
                for request in self._engine.end_step():
                    self._deliver(request, self._clients[request])
            self._arrival.clear()

    def _deliver(self, request: Request, client: Client) -> None:
        self._metrics.observe_tokens(request, client.heard_s)
        client.heard_s = request.last_token_s
        # Straight to the socket: waking the handler for each token would cost more than the rest of the server.
        if client.stream and not client.stream.is_closing():
            client.stream.write(b"".join(b"%x\r\n%b\r\n" % (len(event), event) for event in client.reply.events()))
        if request.finished:
            self._metrics.observe_finish(request, client.reply.stop_reason)
            client.done.set()

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        key = self._settings.api_key
        is_messages = request.path == _MESSAGES_PATH
        if key and request.path.startswith("/v1") and request.headers.get("Authorization") != f"Bearer {key}":
            if not is_messages:
                return web.json_response({"error": "Unauthorized"}, status=401)
            if request.headers.get("x-api-key") != key:
                return Refusal(401, "invalid x-api-key").messages_response
        try:
            return await handler(request)
        except Refusal as refusal:
            return refusal.messages_response if is_messages else refusal.response
        except BadImage as error:
            return Refusal(400, str(error)).response
        except web.HTTPNotFound:
            return web.json_response({"detail": "Not Found"}, status=404)

    def _models(self) -> web.Response:
        models = self._settings.models
        card = {
            "object": "model",
            "owned_by": self._owner,
            "root": models[0],
            "max_model_len": self._settings.max_model_len,
        }
        return web.json_response({"object": "list", "data": [{"id": name, **card} for name in models]})

    async def _read(self, http: web.Request, kind: type[_AnyBody]) -> _AnyBody:
        try:
            body = msgspec.json.decode(await http.read(), type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise Refusal(400, str(error)) from None
        if body.model and body.model not in self._settings.models:
            aliases = ", ".join(self._settings.models)
            raise Refusal(404, f"The model `{body.model}` does not exist. Valid aliases: {aliases}.", "model")
        return body

    async def _tokenize(self, http: web.Request) -> web.Response:
        body = await self._read(http, Body)
        tokens = [zlib.crc32(token.encode()) % VOCABULARY for token in body.tokens(chat=body.messages is not None)]
        return web.json_response(
            {"count": len(tokens), "max_model_len": self._settings.max_model_len, "tokens": tokens}
        )

    def _check(self, body: Body, prompt_tokens: int) -> None:
        limit, max_images = self._settings.max_model_len, self._settings.max_images
        if body.image_count > max_images:
            raise Refusal(400, f"At most {max_images} image(s) may be provided in one prompt.", "image")
        if body.stream_options and not body.stream:
            raise Refusal(400, "Stream options can only be defined when `stream=True`.", "stream_options")
        if not prompt_tokens:
            raise Refusal(400, "The prompt is empty. Give `messages` for a chat, or `prompt` for a completion.")
        if prompt_tokens >= limit:
            message = (
                f"This model's maximum context length is {limit} tokens. However, your prompt contains at least "
                f"{prompt_tokens} input tokens, which leaves no room for output. Please reduce its length."
            )
            raise Refusal(400, message, "input_tokens")
        self._fail_if_due()

    def _fail_if_due(self) -> None:
        error_rate = self._settings.error_rate
        self._requests += 1
        if int(self._requests * error_rate) > int((self._requests - 1) * error_rate):
            raise Refusal(500, "A simulated failure, as --error-rate asked.")

    async def _complete(self, http: web.Request) -> web.StreamResponse:
        body, chat = await self._read(http, Body), "chat" in http.path
        return await self._answer(http, body, self._reply(Reply, body, chat))

    async def _create_message(self, http: web.Request) -> web.StreamResponse:
        body = (await self._read(http, MessagesBody)).as_chat()
        return await self._answer(http, body, self._reply(MessagesReply, body))

    async def _respond(self, http: web.Request) -> web.StreamResponse:
        asked = await self._read(http, ResponsesBody)
        if asked.previous_response_id and asked.previous_response_id not in self._histories:
            raise Refusal(404, f"Response with id '{asked.previous_response_id}' not found.", "response_id")
        messages = [*self._histories.get(asked.previous_response_id or "", ()), *asked.new_messages()]
        body = asked.as_chat(messages)
        reply = self._reply(ResponsesReply, body)
        if asked.store:
            self._histories[reply.response_id] = [*messages, chat_message("assistant", reply.answer)]
            if len(self._histories) > MAX_STORED_RESPONSES:
                del self._histories[next(iter(self._histories))]
        return await self._answer(http, body, reply)

    async def _embed(self, http: web.Request) -> web.Response:
        return await self._pool(await self._read(http, EmbeddingsBody))

    async def _rerank(self, http: web.Request) -> web.Response:
        return await self._pool(await self._read(http, RerankBody))

    async def _pool(self, body: EmbeddingsBody | RerankBody) -> web.Response:
        arrived_s, counts, limit = time.monotonic(), body.token_counts(), self._settings.max_model_len
        # The engine sets aside a token for each output.
        if max(counts) > min(limit, self._engine.hardware.kv_tokens - 1):
            message = f"This model's maximum context length is {limit} tokens. An input has {max(counts)} tokens."
            raise Refusal(400, message, "input_tokens")
        self._fail_if_due()
        await asyncio.gather(*(self._generate(Client(PooledInput(count, arrived_s), None)) for count in counts))
        usage = {"prompt_tokens": sum(counts), "total_tokens": sum(counts)}
        reply = {"model": body.model or self._settings.models[0], "usage": usage} | body.outputs(self._settings)
        return web.Response(body=msgspec.json.encode(reply), content_type="application/json")

    def _reply(self, kind: type[_AnyReply], body: Body, chat: bool = True) -> _AnyReply:
        arrived_s, prompt = time.monotonic(), body.tokens(chat)
        self._check(body, len(prompt))
        return kind(body, prompt, chat, self._settings, arrived_s)

    async def _answer(self, http: web.Request, body: Body, reply: Reply) -> web.StreamResponse:
        if not body.stream:
            await self._generate(Client(reply, None))
            return web.json_response(reply.whole())
        if http.version < (1, 1):
            raise Refusal(400, "Streams are chunked, so they need HTTP/1.1.")
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
        with suppress(ConnectionResetError):
            await response.prepare(http)
            await self._generate(Client(reply, http.transport))
        return response

    async def _generate(self, client: Client) -> None:
        request = client.reply.request
        self._clients[request] = client
        self._engine.waiting.append(request)
        self._arrival.set()
        try:
            await client.done.wait()
        finally:
            del self._clients[request]
            if not request.finished:
                self._engine.abort(request)


async def serve(hardware: Hardware, settings: Settings, host: str, port: int, tls: ssl.SSLContext | None) -> None:
    """Serve until SIGINT or SIGTERM, which cut running streams as they do in vLLM."""
    server = Server(hardware, settings)
    driver = asyncio.create_task(server.drive())
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, driver.cancel)
    runner = web.AppRunner(
        server.application(),
        access_log=None,
        handler_cancellation=True,
        keepalive_timeout=KEEP_ALIVE_S,
        shutdown_timeout=0.01,
    )
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port, ssl_context=tls, backlog=4096).start()
        address = f"[{host}]" if ":" in host else host
        name = _IMITATIONS[settings.engine].name
        print(f"Simulated {name} at {'https' if tls else 'http'}://{address}:{runner.addresses[0][1]}", flush=True)
        with suppress(asyncio.CancelledError):
            await driver
    finally:
        await runner.cleanup()
