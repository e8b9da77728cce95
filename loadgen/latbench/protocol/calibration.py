"""Learns from a server's own counts how many words make a prompt of a given length."""

import math
from collections.abc import Callable

from latbench.errors import CannotMeasure
from latbench.reasons import FaultReason

FIRST_PROBE_WORDS = 32
_MIN_PROBE_WORDS = 48
LONG_PROMPT_TOKENS = 1024
"""Any server takes a prompt of this length. A longer one may exceed its context."""
_FIRST_STEP_TOKENS = 512


class PromptsCut(CannotMeasure):
    def __init__(self, sent_tokens: float, counted_tokens: int) -> None:
        message = (
            f"the server cuts long prompts without an error: it counted {counted_tokens:,} tokens of about"
            f" {sent_tokens:,.0f}. Raise its context length (OLLAMA_CONTEXT_LENGTH for Ollama), or send shorter prompts"
        )
        super().__init__(FaultReason.PROMPTS_CUT, message)


class LengthCalibrator:
    """Fits tokens = overhead_tokens + tokens_per_word * words to the shortest and the longest prompt that were sent.

    `count` sends a prompt of that many words, and returns the server's count of its tokens, or 0 if there is none.
    """

    def __init__(self, count: Callable[[int], int], first_tokens: int) -> None:
        self._count_tokens, self._first_tokens = count, first_tokens
        self._checked_tokens = 0.0
        self.tokens_per_word = 1.0
        self.overhead_tokens = float(max(first_tokens - FIRST_PROBE_WORDS, 0))
        self.unverified: str | None = None
        """Why the server's counts could not be used, if it gave any."""

    def check_up_to(self, tokens: int) -> None:
        """Raises PromptsCut if a prompt of this length does not arrive whole."""
        if not self._first_tokens or self.unverified or tokens <= self._checked_tokens * 1.05:
            return
        # A word may be several tokens. Learning that on a shorter prompt keeps the long one within the context.
        if tokens > LONG_PROMPT_TOKENS and self._checked_tokens < _FIRST_STEP_TOKENS / 2:
            self.check_up_to(_FIRST_STEP_TOKENS)
            self.check_up_to(tokens)
            return
        words = round((tokens - self.overhead_tokens) / self.tokens_per_word)
        self._probe(max(words, _MIN_PROBE_WORDS))
        self._checked_tokens = tokens

    def _probe(self, words: int) -> None:
        added_words = words - FIRST_PROBE_WORDS
        counted = self._count_tokens(words)
        # Most tokenizers make one token of each word. Any other count needs more evidence.
        if counted and abs(counted - self._first_tokens - added_words) > 2:
            self._check_proportion(words, counted)
        if not counted:
            self.unverified = f"the server gave no count for a prompt of {words:,} words"
        elif counted - self._first_tokens < added_words / 4:
            self.unverified = f"the server counted {counted:,} tokens for a prompt of {words:,} words"
        else:
            self.tokens_per_word = (counted - self._first_tokens) / added_words
            self.overhead_tokens = self._first_tokens - self.tokens_per_word * FIRST_PROBE_WORDS

    def _check_proportion(self, words: int, counted: int) -> None:
        """Raises PromptsCut if the count is well below what a prompt of half the length predicts."""
        # Some servers leave cached tokens out of the count, and the chat template was not cached the first time.
        self._first_tokens = self._count_tokens(FIRST_PROBE_WORDS) or self._first_tokens
        half_added_words = (words - FIRST_PROBE_WORDS) // 2
        half_added_tokens = self._count_tokens(FIRST_PROBE_WORDS + half_added_words) - self._first_tokens
        tokens_per_word = half_added_tokens / half_added_words
        expected = self._first_tokens + tokens_per_word * (words - FIRST_PROBE_WORDS)
        # Words differ in length, so the counts of a server that goes by characters scatter.
        scatter = (8 + 2.5 * math.sqrt(words)) * max(tokens_per_word, 1)
        if counted < expected - scatter:
            sent = max(expected, self.overhead_tokens + self.tokens_per_word * words)
            raise PromptsCut(sent, counted)
