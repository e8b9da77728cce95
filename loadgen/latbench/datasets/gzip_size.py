"""Tells from the start of a gzipped file how large it is. Unpacking 4 GiB only to count them takes 5 to 20 seconds."""

import io
import os
from typing import NamedTuple

import numpy as np
from zlib_ng import zlib_ng

SAMPLE_BYTES = 256 * 2**20
_READ_BYTES, _PIECE_BYTES = 2**16, 2**20
_GZIP_FORMAT = 31
_TRAILER_MODULUS = 2**32
_MAX_ESTIMATE_ERROR = 0.05


class Size(NamedTuple):
    unpacked_bytes: int
    lines: int


def count_line_ends(data: bytes) -> int:
    for ending in b"\n\r":
        if ending in data:
            return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ending))  # Far faster than bytes.count.
    return 0


def estimated_size(file: io.BufferedReader) -> Size | None:
    """None if the whole file is within SAMPLE_BYTES, and so is quickly counted."""
    descriptor, member = file.fileno(), zlib_ng.decompressobj(_GZIP_FORMAT)
    used = unpacked = lines = 0
    is_joined = False
    while unpacked < SAMPLE_BYTES:
        packed = os.pread(descriptor, _READ_BYTES, used)
        if member.eof:  # `cat` joins gzipped files into one.
            member, is_joined = zlib_ng.decompressobj(_GZIP_FORMAT), True
            if not packed.startswith(b"\x1f"):
                return None
        if not packed:
            return None
        data = member.decompress(packed, _PIECE_BYTES)
        used += len(packed) - len(member.unused_data if member.eof else member.unconsumed_tail)
        unpacked += len(data)
        lines += count_line_ends(data)
    packed_bytes = os.fstat(descriptor).st_size
    size = unpacked * packed_bytes // used
    # A file that was packed in one go ends with its exact size, less any multiple of 4 GiB.
    stated = int.from_bytes(os.pread(descriptor, 4, packed_bytes - 4), "little")
    stated += _TRAILER_MODULUS * round((size - stated) / _TRAILER_MODULUS)
    is_stated = not is_joined and abs(stated / size - 1) <= _MAX_ESTIMATE_ERROR
    size = stated if is_stated else size
    return Size(size, lines * size // unpacked)
