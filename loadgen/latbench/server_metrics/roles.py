"""Tells prefill pods from the others, where a router sends each request to one pod of each kind."""

from collections.abc import Mapping

Increases = Mapping[str, Mapping[str, float]]
"""By pod, then by counter."""

MIN_PREFILL_REQUESTS = 3
MIN_PREFILL_SHARE = 0.25
"""Of the other pods' requests. Some routers send only long prompts to a prefill pod."""
MAX_PREFILL_TOKENS_PER_REQUEST = 1.5


def prefill_pods(increases: Increases) -> set[str]:
    """A router asks a prefill pod for one token. Other clients' requests, like ours, generate more.

    Where tokens cannot tell, as when every reply has one token, a pod's name does.
    """
    active = {name: pod for name, pod in increases.items() if pod.get("requests")}
    decoding = {
        name
        for name, pod in active.items()
        if pod.get("output_tokens", 0) > MAX_PREFILL_TOKENS_PER_REQUEST * pod["requests"]
    }
    if not decoding:
        named = {name for name in increases if "prefill" in name}
        return named if active.keys() - named else set()
    found = active.keys() - decoding
    prefilled, decoded = (sum(active[name]["requests"] for name in group) for group in (found, decoding))
    return found if prefilled >= max(MIN_PREFILL_REQUESTS, MIN_PREFILL_SHARE * decoded) else set()
