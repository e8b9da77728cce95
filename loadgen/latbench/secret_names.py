"""Tells from its name whether a header, query parameter, flag, variable or JSON field holds a secret."""

import re
from functools import lru_cache

_MAX_NAME_LENGTH = 256
_WORD = re.compile("[A-Z]+(?![a-z])|[A-Z]?[a-z]+")

# Anywhere in a name, once its separators are gone: SECRET_KEY_BASE, x-goog-api-key, OPENAI_API_KEY_PROD.
_SECRET_PARTS = re.compile(
    "secret|passw(or)?d|passphrase|credential|(auth|connection)string|otlp.*headers"
    "|(api|access|account|app|auth|encryption|license|master|private|signing|subscription)key"
    "|(access|api|auth|bearer|hf|hub|refresh|security|session)token(?!iz)"
)
# At the end of a name: X-Amz-Signature, Proxy-Authorization, JSESSIONTOKEN.
_SECRET_ENDINGS = ("authentication", "authorization", "cookie", "cookies", "signature", "token")
# As the last word of a name. These are too short to look for inside a word: bypass, monkey.
_SECRET_WORDS = {
    *("assertion", "auth", "bearer", "creds", "dsn", "hmac", "jwt", "key"),
    *("oauth", "pass", "pat", "psk", "pwd", "sas", "sig"),
}

# A last word that says how the value is written, and not what it is: X-Auth-Header, TOKEN_B64.
_ENCODINGS = {"b", "base", "data", "header", "json", "v", "value"}
# A last word that shows the value to be about a secret, and not the secret: secretName, API_KEY_FILE.
_REFERENCES = {"dir", "enabled", "env", "file", "length", "name", "path", "ref", "ttl", "type", "uri", "url"}
# By last word, the words before it that make the name harmless: Idempotency-Key, prompt_cache_key, eos_token.
_HARMLESS_BEFORE = {
    "key": {
        *("affinity", "balance", "balancing", "cache", "dedup", "group", "hash", "idempotence", "idempotency", "label"),
        *("lb", "partition", "prefix", "public", "route", "routing", "shard", "sharding", "sort", "sticky", "topology"),
    },
    "token": {
        *("bos", "cls", "end", "eos", "eot", "first", "idempotency", "image", "last", "mask", "max", "min", "new"),
        *("output", "pad", "per", "sep", "special", "start", "stop", "unk"),
    },
    "pass": {"first", "forward", "multi", "second", "single"},
}


@lru_cache(maxsize=1024)
def is_secret_name(name: str) -> bool:
    """Whether a value of this name is a credential, however the name is capitalised and its words are separated."""
    words = [word.lower() for word in _WORD.findall(name[-_MAX_NAME_LENGTH:])]
    while words and words[-1] in _ENCODINGS:
        words.pop()
    if not words or words[-1] in _REFERENCES:
        return False
    joined = "".join(words)
    if _SECRET_PARTS.search(joined):
        return True
    if len(words) > 1 and words[-2] in _HARMLESS_BEFORE.get(words[-1], ()):
        return False
    return words[-1] in _SECRET_WORDS or joined.endswith(_SECRET_ENDINGS)


def is_secret_parameter(name: str) -> bool:
    """For a URL's query, where Azure Functions and OAuth call their secret `code`."""
    return name.lower() == "code" or is_secret_name(name)
