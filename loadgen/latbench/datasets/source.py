"""Opens a path or URL, plain or gzipped, as a stream of text or as a Parquet file."""

import codecs
import io
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import NamedTuple

from zlib_ng import gzip_ng, zlib_ng  # Several times faster than the standard library's.

from latbench.datasets.gzip_size import SAMPLE_BYTES, count_line_ends, estimated_size
from latbench.datasets.parquet import PARQUET_MAGIC, Parquet
from latbench.errors import BadInput
from latbench.redaction import without_signature

CHUNK_BYTES = 2**20
MAX_FILE_BYTES = 4 * 2**30
MAX_LINES = 50_000_000
MAX_ROW_CHARS = 16 * 2**20
_URL = re.compile("(https?|s3|gs|gcs)://")
_PARQUET_START = re.compile(PARQUET_MAGIC + rb"[^ -~]")  # A prompt may start with the same four letters.
_NOT_DATA = {
    r"(?i)\s*<(!doctype html|html|\?xml)": "this is a web page or XML; use the address of the raw file",
    "version https://git-lfs": "this is a Git LFS pointer; fetch the file itself with `git lfs pull`",
}
_SAVE_AS_TEXT = "save the file as UTF-8 text, CSV, JSONL or Parquet (not Excel, ZIP or UTF-16)"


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
                rest = ""
                line += chunk.count("\n")
            rest += start_of_next
        if rest:
            yield rest


def check_row_size(chars: int, line: int) -> None:
    if chars > MAX_ROW_CHARS:
        raise BadInput(f"line {line}: this row is longer than the limit of {MAX_ROW_CHARS:,} characters")


def quote(value: object) -> str:
    """A user's value, short and on one line, for a message."""
    text = repr(value[:100] if isinstance(value, str) else value)
    return text if len(text) <= 60 else text[:57] + "..."


@contextmanager
def _download(url: str) -> Iterator[io.BufferedReader]:
    read_fd, write_fd = os.pipe()
    command = [sys.executable, "-P", "-m", "latbench.datasets.download", url]
    with open(write_fd, "wb") as write_end:  # Not os.close, which gevent puts off, so that the pipe would never end.
        child = subprocess.Popen(command, stdout=write_end, stderr=subprocess.PIPE)
    with open(read_fd, "rb") as pipe, child:
        try:
            yield pipe
        finally:
            has_unread_data = pipe.peek(1)
            if has_unread_data:
                child.kill()
            _, stderr = child.communicate()
            if child.returncode and not has_unread_data:
                # This replaces any error about the text, which was only cut short.
                cause = stderr.decode(errors="replace").strip().rpartition("\n")[2] or "it was killed"
                raise BadInput("the download failed: " + re.sub(r"\?\S+", "", cause)) from None


def _check_size(size: int, basis: str = "") -> None:
    if size > MAX_FILE_BYTES:
        raise BadInput(f"larger than the limit of {MAX_FILE_BYTES >> 30} GiB, unpacked{basis}; split the file")


def _check_lines(lines: int, basis: str = "") -> None:
    if lines > MAX_LINES:
        raise BadInput(f"more than the limit of {MAX_LINES:,} lines{basis}; split the file")


def _is_gzipped(file: io.BufferedReader) -> bool:
    return file.peek(1).startswith(b"\x1f")


def _unpacked_pieces(file: io.BufferedReader) -> Iterator[tuple[int, bytes]]:
    """The file in pieces, each with the line that it starts in. The last is empty."""
    plain = gzip_ng.GzipFile(fileobj=file) if _is_gzipped(file) else file
    size, line = 0, 1
    while data := plain.read(CHUNK_BYTES):
        yield line, data
        size += len(data)
        line += count_line_ends(data)
        _check_size(size)
        ends_a_line = data.endswith((b"\n", b"\r"))
        _check_lines(line - 1 if ends_a_line else line)
    yield line, b""


def _check_limits_first(file: io.BufferedReader) -> None:
    """Counting takes a second where parsing up to the limit would take minutes."""
    _check_size(os.fstat(file.fileno()).st_size)
    if _is_gzipped(file) and (size := estimated_size(file)):
        basis = f", to judge by its first {SAMPLE_BYTES >> 20} MiB"
        _check_size(size.unpacked_bytes, basis)
        _check_lines(size.lines, basis)
    for _ in _unpacked_pieces(file):
        pass
    file.seek(0)


@contextmanager
def _opened(location: str) -> Iterator[io.BufferedReader]:
    """A gzipped download is saved first, so that its size is known before it is parsed."""
    is_remote = _URL.match(location)
    with _download(location) if is_remote else open(location, "rb") as file, ExitStack() as stack:
        if not (is_remote and _is_gzipped(file)):
            yield file
            return
        copy = stack.enter_context(tempfile.TemporaryFile())
        while data := file.read(CHUNK_BYTES):
            copy.write(data)
            _check_size(copy.tell())
        copy.flush()
        saved = stack.enter_context(open(copy.fileno(), "rb", closefd=False))
        saved.seek(0)
        yield saved


def _decoded_chunks(pieces: Iterator[tuple[int, bytes]]) -> Iterator[str]:
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8-sig")(), translate=True)
    for line, data in pieces:
        try:
            chunk = decoder.decode(data, final=not data)
        except UnicodeDecodeError as error:
            line += error.object.count(b"\n", 0, error.start)
            raise BadInput(f"line {line}: not UTF-8; {_SAVE_AS_TEXT}") from None
        if "\0" in chunk:
            line += chunk.count("\n", 0, chunk.index("\0"))
            raise BadInput(f"line {line}: binary data; {_SAVE_AS_TEXT}")
        yield chunk


def _as_text(pieces: Iterator[tuple[int, bytes]], name: str) -> Text:
    chunks = _decoded_chunks(pieces)
    head = next(chunks)
    for pattern, problem in _NOT_DATA.items():
        if re.match(pattern, head):
            raise BadInput(problem)
    _, suffix = os.path.splitext(name.lower().removesuffix(".gz"))
    return Text(suffix, head, chain([head], chunks))


def _as_parquet(file: io.BufferedReader, pieces: Iterator[tuple[int, bytes]], stack: ExitStack) -> Parquet:
    """Parquet's index is at its end, so a download or a gzipped file is first copied to a temporary file."""
    if file.seekable() and os.pread(file.fileno(), len(PARQUET_MAGIC), 0) == PARQUET_MAGIC:
        parquet = Parquet(file)
    else:
        copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        copy.writelines(data for _, data in pieces)
        parquet = Parquet(copy)
    _check_size(parquet.unpacked_bytes())
    _check_lines(parquet.row_count)
    return parquet


@contextmanager
def open_file(location: str) -> Iterator[Text | Parquet]:
    """Puts the file's name before any BadInput that is raised while it is open."""
    name = without_signature(location) if _URL.match(location) else location
    row_word = "line"
    try:
        with _opened(location) as file, ExitStack() as stack:
            if file.seekable():
                _check_limits_first(file)
            rest = _unpacked_pieces(file)
            line, start = next(rest)
            pieces = chain([(line, start)], rest)
            if _PARQUET_START.match(start):
                row_word = "row"
                yield _as_parquet(file, pieces, stack)
            else:
                yield _as_text(pieces, name)
    except BadInput as error:
        if str(error).startswith("line "):
            raise BadInput(f"{name}, {row_word}{str(error).removeprefix('line')}") from None
        raise BadInput(f"{name}: {error}") from None
    except (gzip_ng.BadGzipFile, EOFError, zlib_ng.error) as error:
        raise BadInput(f"{name}: the gzip data is damaged or cut short ({error}); copy the file again") from None
    except OSError as error:
        raise BadInput(f"cannot read {name}: {error.strerror or error}") from None
