"""The KV cache: fixed-size blocks, shared between sequences that start with the same tokens."""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

BLOCK_TOKENS = 16


def block_keys(tokens: Sequence[Hashable], salt: str | None = None) -> list[int]:
    """One key for each whole block. A key depends on all the tokens before it too."""
    keys = [hash(salt)]
    for end in range(BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS):
        keys.append(hash((keys[-1], *tokens[end - BLOCK_TOKENS : end])))
    return keys[1:]


@dataclass(slots=True)
class Lease:
    """The blocks that one sequence holds. Others can use the first `shared` of them."""

    keys: Sequence[int] = ()
    blocks: int = 0
    shared: int = 0


class Cache:
    def __init__(self, tokens: int) -> None:
        self.blocks = -(-tokens // BLOCK_TOKENS)
        self.used = 0
        self._holders: Counter[int] = Counter()
        self._idle: OrderedDict[int, None] = OrderedDict()

    def adopt(self, lease: Lease, tokens: int) -> int:
        """Start a lease with the cached prefix of `tokens` tokens, and return the prefix's length."""
        # The last token is always computed, because it yields the next one.
        for key in lease.keys[: (tokens - 1) // BLOCK_TOKENS]:
            if key not in self._holders and key not in self._idle:
                break
            lease.blocks += 1
        self.used += lease.blocks
        self.share(lease, lease.blocks * BLOCK_TOKENS)
        return lease.blocks * BLOCK_TOKENS

    def grow(self, lease: Lease, tokens: int) -> bool:
        """Make the lease hold `tokens` tokens, if they fit."""
        missing = -(-tokens // BLOCK_TOKENS) - lease.blocks
        if missing <= 0:
            return True
        if self.used + missing > self.blocks:
            return False
        self.used += missing
        lease.blocks += missing
        while self.used + len(self._idle) > self.blocks:
            self._idle.popitem(last=False)
        return True

    def share(self, lease: Lease, tokens: int) -> None:
        """Offer the whole blocks among the first `tokens` tokens to other sequences."""
        for key in lease.keys[lease.shared : tokens // BLOCK_TOKENS]:
            if key in self._holders:
                self.used -= 1
            self._idle.pop(key, None)
            self._holders[key] += 1
            lease.shared += 1

    def release(self, lease: Lease) -> None:
        self.used -= lease.blocks - lease.shared
        # Tail first, so that eviction keeps the start of a prompt longest.
        for key in reversed(lease.keys[: lease.shared]):
            self._holders[key] -= 1
            if not self._holders[key]:
                del self._holders[key]
                self._idle[key] = None
                self.used -= 1
        lease.blocks = lease.shared = 0
