"""The words that servers use for why a reply ended, in lower case. Any other word is an ordinary end."""

AT_LIMIT = frozenset({"length", "max_tokens", "model_length"})
ABORTED = frozenset({"abort", "error", "cancelled", "network_error", "insufficient_system_resource"})
FILTERED = frozenset(
    {"content_filter", "content_filtered", "sensitive", "guardrail_intervened", "safety", "recitation"}
)
