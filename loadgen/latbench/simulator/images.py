"""The tokens of an image: one for each patch of 28 by 28 pixels, as in the Qwen2-VL models."""

import io
import math
import zlib
from base64 import b64decode

from PIL import Image

_PATCH_SIDE = 28
_UNFETCHED_TOKENS = 256


class BadImage(Exception):
    """A data URL holds no image."""


def image_tokens(url: str) -> list[str]:
    """Equal images give equal tokens. No URL is fetched."""
    token = f"<|image-{zlib.crc32(url.encode())}|>"
    if not url.startswith("data:"):
        return [token] * _UNFETCHED_TOKENS
    try:
        width, height = Image.open(io.BytesIO(b64decode(url.partition(",")[2]))).size
    except (OSError, ValueError, Image.DecompressionBombError):
        raise BadImage("cannot identify image file") from None
    return [token] * (math.ceil(width / _PATCH_SIDE) * math.ceil(height / _PATCH_SIDE))
