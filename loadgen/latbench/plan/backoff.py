"""How long a closed-loop user pauses after the server has refused its request."""

from latbench.protocol.reply import Reply

MIN_PAUSE_S = 0.05
MAX_PAUSE_S = 1.0
_MAX_DOUBLINGS = 8
# These statuses are about the one request, so the next may follow at once.
_REQUEST_FAULTS = (400, 413, 422, 500)


def _is_refusal(reply: Reply) -> bool:
    if reply.error is None:
        return False
    if not reply.status:
        return reply.error[0] != "Timeout"
    return reply.retry_after_s is not None or (reply.status > 200 and reply.status not in _REQUEST_FAULTS)


class Backoff:
    def __init__(self, users: int, max_retry_after_s: float) -> None:
        self._users, self._max_retry_after_s = users, max_retry_after_s
        self._refusals_in_a_row = 0

    def pause_s(self, reply: Reply) -> float:
        """Doubles each time that all users have been refused, and is never shorter than the server asks."""
        if not _is_refusal(reply):
            self._refusals_in_a_row = 0
            return 0
        doublings = min(self._refusals_in_a_row // self._users, _MAX_DOUBLINGS)
        self._refusals_in_a_row += 1
        own_pause_s = min(MIN_PAUSE_S * 2.0**doublings, MAX_PAUSE_S)
        return max(own_pause_s, min(reply.retry_after_s or 0, self._max_retry_after_s))
