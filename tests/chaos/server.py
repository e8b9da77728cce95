"""The simulator, made to tell the witness of each request. Target pods run this text with `python -c`."""

import asyncio
import json
import os
import socket
import sys
import time

if os.environ.get("CRASHES") == "yes":
    sys.exit("torch.OutOfMemoryError: CUDA out of memory.")

from aiohttp import web

from latbench.simulator import server
from latbench.simulator.command import simulate

line = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
host, port = os.environ["WITNESS"].split(":")
plain = server.Server.application


@web.middleware
async def tell(request, handler):
    if request.path.endswith("completions"):
        tokens = json.loads(await request.read())["max_tokens"]
        seen = [request.headers["X-Run"], tokens, request.remote, socket.gethostname(), time.time()]
        line.sendto(json.dumps(seen).encode(), (host, int(port)))
        await asyncio.sleep(float(request.headers.get("X-Delay", 0)))
    return await handler(request)


def application(self):
    app = plain(self)
    app.middlewares.append(tell)
    return app


server.Server.application = application
simulate(host="0.0.0.0", step_ms=float(os.environ["STEP_MS"]), sequence_ms=0, prefill_token_ms=0)
