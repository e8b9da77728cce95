"""Reads a target's keys, and hides them in what the server says: servers echo a refused key in their errors."""

import os

from latbench.errors import BadInput
from latbench.protocol.config import ClientConfig
from latbench.protocol.reply import Reply
from latbench.redaction import HIDDEN, KEY_PIECE_LENGTH, hide, masked_prose


def read_key(variable: str) -> str:
    # A Secret made from a file usually ends in a line feed.
    value = os.environ.get(variable, "").strip()
    if not value and masked_prose(variable) != variable:
        raise BadInput("env holds what looks like a key; put the key in an environment variable, and write its name")
    if not value:
        raise BadInput(f"the key or header in ${variable} is empty or not set")
    if not (value.isascii() and value.isprintable()):
        raise BadInput(f"the key or header in ${variable} must be one line of ASCII")
    return value


def redact(client_config: ClientConfig, text: str, max_characters: int = 1000) -> str:
    """The start of a server's text, without the target's keys."""
    text = text[: max_characters + KEY_PIECE_LENGTH]
    variables = [client_config.key_variable, *client_config.header_variables.values()]
    for key in [read_key(variable) for variable in variables if variable]:
        text = hide(key, text)
        if " " in key:  # a header's value may be a scheme and a key
            text = hide(key.split()[-1], text)
    return text[:max_characters]


def holds_key(client_config: ClientConfig, name: str) -> bool:
    """Whether the name contains part of a key. A match of fewer than KEY_PIECE_LENGTH characters is taken as chance."""
    without_keys = redact(client_config, name, 2 * len(name)).replace(HIDDEN, "")
    return len(name) - len(without_keys) >= KEY_PIECE_LENGTH


def redact_reply(client_config: ClientConfig, reply: Reply) -> None:
    if reply.error:
        kind, message = reply.error
        reply.error = kind, redact(client_config, message)
    if reply.id:
        reply.id = redact(client_config, reply.id)
