"""Streams the text of a path or URL, plain or gzipped."""

import codecs
import gzip
import io
import os
import re
import subprocess
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import NamedTuple

from latbench.errors import BadInput
from latbench.masking import without_signature

CHUNK_BYTES = 2**20
MOST_FILE_BYTES = 4 * 2**30
MOST_LINES = 50_000_000
MOST_ROW_CHARS = 16 * 2**20
_URL = re.compile("(https?|s3|gs|gcs)://")
_NOT_DATA = {
    r"(?i)\s*<(!doctype html|html|\?xml)": "this is a web page or XML; use the address of the raw file",
    "version https://git-lfs": "this is a Git LFS pointer; fetch the file itself with `git lfs pull`",
}
_SAVE_AS_TEXT = "save the file as UTF-8 text, CSV or JSONL (not Excel, Parquet, ZIP or UTF-16)"


class Text(NamedTuple):
    suffix: str
    """The file name's ending in lower case, without any .gz."""
    head: str
    """The start of the text, for recognising its format."""
    chunks: Iterator[str]
    """All of the text, with every line ending as a line feed."""

    def lines(self) -> Iterator[str]:
        rest, line = "", 1
        for chunk in self.chunks:
            whole, end, start_of_next = chunk.rpartition("\n")
            check_row_size(len(rest) + len(chunk.partition("\n")[0]), line)
            if end:
                yield from io.StringIO(rest + whole + end)
                rest, line = "", line + chunk.count("\n")
            rest += start_of_next
        if rest:
            yield rest


def check_row_size(chars: int, line: int) -> None:
    if chars > MOST_ROW_CHARS:
        raise BadInput(f"line {line}: this row is longer than the limit of {MOST_ROW_CHARS:,} characters")


def quote(value: object) -> str:
    """A user's value, short and on one line, for a message."""
    text = repr(value[:100] if isinstance(value, str) else value)
    return text if len(text) <= 60 else text[:57] + "..."


@contextmanager
def _download(url: str) -> Iterator[io.BufferedReader]:
    reading, writing = os.pipe()
    command = [sys.executable, "-P", "-m", "latbench.files.download", url]
    with open(writing, "wb") as childs_end:  # Not os.close, which gevent puts off, so that the pipe would never end.
        child = subprocess.Popen(command, stdout=childs_end, stderr=subprocess.PIPE)
    with open(reading, "rb") as pipe, child:
        try:
            yield pipe
        finally:
            if abandoned := pipe.peek(1):
                child.kill()
            complaint = child.communicate()[1]
            if child.returncode and not abandoned:
                # This replaces any complaint about the text, which was only cut short.
                cause = complaint.decode(errors="replace").strip().rpartition("\n")[2] or "it was killed"
                raise BadInput("the download failed: " + re.sub(r"\?\S+", "", cause)) from None


def _check_size(size: int) -> None:
    if size > MOST_FILE_BYTES:
        raise BadInput(f"larger than the limit of {MOST_FILE_BYTES >> 30} GiB, unpacked; split the file")


def _unpack(file: io.BufferedReader) -> Iterator[tuple[int, bytes]]:
    """The file in pieces, each with the line that it starts in. The last is empty."""
    plain = gzip.GzipFile(fileobj=file) if file.peek(1).startswith(b"\x1f") else file
    size, line = 0, 1
    while data := plain.read(CHUNK_BYTES):
        yield line, data
        size, line = size + len(data), line + (data.count(b"\n") or data.count(b"\r"))
        _check_size(size)
        if line - data.endswith((b"\n", b"\r")) > MOST_LINES:
            raise BadInput(f"more than the limit of {MOST_LINES:,} lines; split the file")
    yield line, b""


def _check_limits_first(file: io.BufferedReader) -> None:
    """Counting takes a second where parsing up to the limit would take minutes."""
    _check_size(os.fstat(file.fileno()).st_size)
    for _ in _unpack(file):
        pass
    file.seek(0)


def _decode(file: io.BufferedReader) -> Iterator[str]:
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8-sig")(), translate=True)
    for line, data in _unpack(file):
        try:
            chunk = decoder.decode(data, final=not data)
        except UnicodeDecodeError as error:
            line += error.object.count(b"\n", 0, error.start)
            raise BadInput(f"line {line}: not UTF-8; {_SAVE_AS_TEXT}") from None
        if (at := chunk.find("\0")) >= 0:
            line += chunk.count("\n", 0, at)
            raise BadInput(f"line {line}: binary data; {_SAVE_AS_TEXT}")
        yield chunk


@contextmanager
def open_text(location: str) -> Iterator[Text]:
    """Puts the file's name before any BadInput that is raised while it is open."""
    remote = _URL.match(location)
    name = without_signature(location) if remote else location
    try:
        with _download(location) if remote else open(location, "rb") as file:
            if file.seekable():
                _check_limits_first(file)
            chunks = _decode(file)
            head = next(chunks)
            for pattern, problem in _NOT_DATA.items():
                if re.match(pattern, head):
                    raise BadInput(problem)
            yield Text(os.path.splitext(name.lower().removesuffix(".gz"))[1], head, chain([head], chunks))
    except BadInput as error:
        raise BadInput(f"{name}{',' if str(error).startswith('line ') else ':'} {error}") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise BadInput(f"{name}: the gzip data is damaged or cut short ({error}); copy the file again") from None
    except OSError as error:
        raise BadInput(f"cannot read {name}: {error.strerror or error}") from None
