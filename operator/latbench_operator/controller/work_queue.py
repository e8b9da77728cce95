"""Runs a reconcile function for each object when woken or when due: never twice at once, and again after a failure."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from weakref import WeakSet

from latbench.kube.api import ApiError

Key = tuple[str, str]
_MIN_PAUSE_S = 0.05
_MIN_BACKOFF_S = 0.5
_MAX_BACKOFF_S = 10
_ALL_THREADS: WeakSet[ThreadPoolExecutor] = WeakSet()
log = logging.getLogger(__name__)


def finish_passes() -> None:
    """Call it before Python exits. From then on no thread takes work, which a pass would take for a defect."""
    for threads in list(_ALL_THREADS):
        threads.shutdown(cancel_futures=True)


class WorkQueue:
    """Used in place of kopf's timers and daemons, which add a finalizer and stop for good after one failed write."""

    def __init__(self, reconcile: Callable[[str, str], float]) -> None:
        """`reconcile(namespace, name)` may block. It returns the seconds until it is due again; infinity for never."""
        self._reconcile = reconcile
        self._threads = ThreadPoolExecutor(16)
        _ALL_THREADS.add(self._threads)
        self._loops: dict[Key, tuple[asyncio.Event, asyncio.Task[None]]] = {}
        self._started: dict[Key, float] = {}

    def wake(self, namespace: str, name: str, first_after_s: float = 0) -> None:
        """Starts a pass now, or after `first_after_s` if none was due for this object."""
        key = (namespace, name)
        if key in self._loops:
            woken, _ = self._loops[key]
            woken.set()
        elif first_after_s < math.inf:
            woken = asyncio.Event()
            self._loops[key] = woken, asyncio.create_task(self._loop(key, woken, first_after_s))

    def longest_pass_s(self) -> float:
        """How long the oldest pass under way has taken so far."""
        return time.monotonic() - min(self._started.values(), default=time.monotonic())

    async def _loop(self, key: Key, woken: asyncio.Event, pause_s: float) -> None:
        backoff_s = _MIN_BACKOFF_S
        while pause_s < math.inf or woken.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(woken.wait(), max(pause_s, 0))
            woken.clear()
            self._started[key] = time.monotonic()
            try:
                pause_s = await asyncio.get_running_loop().run_in_executor(self._threads, self._reconcile, *key)
                backoff_s = _MIN_BACKOFF_S
            except Exception as error:
                is_conflict = isinstance(error, ApiError) and error.status == 409
                if not is_conflict:
                    log.warning("%s/%s: %s; trying again", *key, error, exc_info=not isinstance(error, ApiError))
                pause_s = backoff_s
                backoff_s = min(2 * backoff_s, _MAX_BACKOFF_S)
            finally:
                del self._started[key]
            await asyncio.sleep(_MIN_PAUSE_S)
        del self._loops[key]
