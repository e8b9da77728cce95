"""Makes a different JPEG image of any size for each request, in about the time that it takes to copy it.

Encoding an image takes milliseconds, which would delay requests. So Pillow encodes one picture before the load starts,
with a restart marker between its tiles of 16 by 16 pixels. Such tiles decode independently, so any sequence of them is
a valid image. The first tiles of an image spell its number, as the first words of a prompt do.
"""

import io
import math
import re
from base64 import b64encode
from functools import cache
from itertools import accumulate
from random import Random
from struct import pack
from typing import Any, NamedTuple

from latbench.datasets.rows import Message
from latbench.plan.commands import ImagePlan
from latbench.spec.workload import MAX_IMAGES

_TILE_SIDE = 16
_PICTURE_SIDE = 1024
_DETAIL_PIXELS = 8  # The picture is noise that is this much enlarged, which compresses about as a photograph does.
_QUALITY = 85
_CYCLE_TILES = 1024
_MARKERS = 8  # Restart markers count from 0 to 7, and start again.
_TILES_PER_MARKER = _CYCLE_TILES // _MARKERS
_RESTART_MARKER = re.compile(rb"\xff[\xd0-\xd7]")
_START_OF_FRAME, _START_OF_SCAN, _END_OF_IMAGE = b"\xff\xc0", b"\xff\xda", b"\xff\xd9"


class _Tiles(NamedTuple):
    before_size: bytes
    after_size: bytes
    """The file's start, on either side of its height and width, up to the end of its first tile."""
    cycle: list[str]
    """Further tiles in base64, each after its marker."""
    two_cycles: str
    """Those joined, twice, so that no slice has to wrap."""
    starts: list[int]


@cache
def prepare_tiles() -> _Tiles:
    """Takes some tens of milliseconds the first time, so call it before the load starts."""
    from PIL import Image  # here, since most runs send no images

    side = _PICTURE_SIDE // _DETAIL_PIXELS
    noise = Image.frombytes("RGB", (side, side), Random(0).randbytes(3 * side * side))
    file = io.BytesIO()
    picture = noise.resize((_PICTURE_SIDE, _PICTURE_SIDE), Image.Resampling.BILINEAR)
    picture.save(file, "JPEG", quality=_QUALITY, subsampling="4:2:0", restart_marker_blocks=1)
    jpeg = file.getvalue()
    scan_at = jpeg.index(_START_OF_SCAN) + 2
    tiles_at = scan_at + int.from_bytes(jpeg[scan_at : scan_at + 2])
    size_at = jpeg.index(_START_OF_FRAME) + 5
    tiles = _RESTART_MARKER.split(jpeg[tiles_at:].removesuffix(_END_OF_IMAGE))
    # Pieces of base64 can be joined only where each encodes a multiple of three bytes.
    first_tile = next(tile for tile in tiles if (tiles_at + len(tile)) % 3 == 0)
    usable = [tile for tile in tiles if (2 + len(tile)) % 3 == 0]
    cycle = [
        b64encode(bytes([0xFF, 0xD0 + (index - 1) % _MARKERS]) + usable[index]).decode()
        for index in range(_CYCLE_TILES)
    ]
    starts = [0, *accumulate(map(len, cycle * 2))]
    return _Tiles(jpeg[:size_at], jpeg[size_at + 4 : tiles_at] + first_tile, cycle, "".join(cycle * 2), starts)


def image_url(number: int, width: int, height: int) -> str:
    """A data URL. The same number gives the same pixels, and another number others."""
    tiles = prepare_tiles()
    count = math.ceil(width / _TILE_SIDE) * math.ceil(height / _TILE_SIDE)
    digits = [number // _TILES_PER_MARKER**position % _TILES_PER_MARKER for position in range(_MARKERS - 1)]
    rounds, rest = divmod(count - _MARKERS, _CYCLE_TILES)
    first = digits[0] * _MARKERS
    start = tiles.starts[first]
    whole_cycles = [tiles.two_cycles[start : tiles.starts[first + _CYCLE_TILES]]] * rounds if rounds else []
    return "".join(
        [
            "data:image/jpeg;base64,",
            b64encode(tiles.before_size + pack(">HH", height, width) + tiles.after_size).decode(),
            *(tiles.cycle[digit * _MARKERS + position] for position, digit in enumerate(digits, 1)),
            *whole_cycles,
            tiles.two_cycles[start : tiles.starts[first + rest]],
            b64encode(_END_OF_IMAGE).decode(),
        ]
    )


def drawn_images(plan: ImagePlan, seed: int, number: int, shared_salt: int) -> list[str]:
    """The URLs of a request's images. `seed` fixes their count and sizes, and `number` makes them unique."""
    draws = Random(seed)
    urls = []
    for position in range(draws.choice(plan.counts)):
        image_number, size_draws = number * (MAX_IMAGES + 1) + position, draws
        if plan.distinct:
            choice = draws.randrange(plan.distinct)
            image_number, size_draws = shared_salt + choice, Random(choice)
        width = size_draws.choice(plan.widths)
        urls.append(image_url(image_number, width, size_draws.choice(plan.heights) if plan.heights else width))
    return urls


def with_images(messages: list[Message], urls: list[str]) -> list[Message]:
    """The images follow the text of the last message, so that a shared prefix stays at the start."""
    *earlier, last = messages
    content = last.get("content") or []
    parts: list[dict[str, Any]] = [{"type": "text", "text": content}] if isinstance(content, str) else [*content]
    parts += [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [*earlier, last | {"content": parts}]
