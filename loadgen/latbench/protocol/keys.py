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


def redact(client_config: ClientConfig, text: str, most: int = 1000) -> str:
    """The start of a server's text, without the route's keys."""
    text = text[: most + KEY_PIECE_LENGTH]
    for key in map(read_key, filter(None, [client_config.key_variable, *client_config.header_variables.values()])):
        text = hide(key, text)
        if " " in key:  # a header's value may be a scheme and a key
            text = hide(key.split()[-1], text)
    return text[:most]


def holds_key(client_config: ClientConfig, name: str) -> bool:
    """Fewer characters than a piece has are likelier chance."""
    return len(name) - len(redact(client_config, name, 2 * len(name)).replace(HIDDEN, "")) >= KEY_PIECE_LENGTH


def redact_reply(client_config: ClientConfig, reply: Reply) -> None:
    if reply.error:
        reply.error = reply.error[0], redact(client_config, reply.error[1])
    if reply.id:
        reply.id = redact(client_config, reply.id)
