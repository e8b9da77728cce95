"""Reads a prompt file of any size into a sample of bounded size."""

import hashlib
import heapq
import random
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from latbench.datasets.conversations import CHAT_FIELDS, FIELDS, PROMPT_FIELDS, REQUEST_TEXT_FIELDS, Records, is_read
from latbench.datasets.objects import is_json, read_objects
from latbench.datasets.parquet import Parquet
from latbench.datasets.rows import BYTES_PER_TOKEN, Prompts, Row
from latbench.datasets.skips import Skips, Unsendable
from latbench.datasets.source import Text, open_file, quote
from latbench.datasets.tables import Header, find_header, plain_name, read_table
from latbench.errors import BadInput

KEEP_BYTES = 24_000_000
_ROW_OVERHEAD_BYTES = 128  # Bounds the memory of very short rows, too.
_TABLE_SUFFIXES = (".csv", ".tsv")
_REQUEST_FIELD_NAMES = {"toolchoice": "tool_choice", "responseformat": "response_format"}
_COLUMN_NAMES = re.compile(r'\s*"?[A-Za-z_][\w.-]*"?(?:[,;\t|]"?[A-Za-z_][\w .-]{0,30}"?)+\n')


class _Sample:
    """Gives each row a random rank and keeps the lowest ranks that fit, so that long rows are as likely as short."""

    def __init__(self, seed: int, keep_bytes: int) -> None:
        self._rank = random.Random(seed).random
        self._keep_bytes = self._free_bytes = keep_bytes
        self._cutoff = 1.0
        self._heap: list[tuple[float, int, bytes]] = []
        self.digest = hashlib.sha256()

    def offer(self, row: Row, line: int) -> None:
        try:
            packed = msgspec.msgpack.encode(row)
        except (UnicodeEncodeError, OverflowError):
            raise Unsendable("half of a Unicode surrogate pair, or a number beyond 64 bits") from None
        if len(packed) + _ROW_OVERHEAD_BYTES > self._keep_bytes:
            raise Unsendable(f"larger than the {self._keep_bytes:,} bytes that are kept of a file")
        # Key order is left out of the digest but kept in the row, where it orders a schema's properties.
        self.digest.update(msgspec.msgpack.encode(row, order="sorted"))
        if (rank := self._rank()) < self._cutoff:
            heapq.heappush(self._heap, (-rank, line, packed))
            self._free_bytes -= len(packed) + _ROW_OVERHEAD_BYTES
        while self._free_bytes < 0:
            negated_rank, _, dropped = heapq.heappop(self._heap)
            self._cutoff = -negated_rank
            self._free_bytes += len(dropped) + _ROW_OVERHEAD_BYTES

    def rows(self) -> list[Row]:
        decode = msgspec.msgpack.Decoder(Row).decode
        return [msgspec.structs.replace(decode(packed), line=line) for _, line, packed in sorted(self._heap)]


def _holds_requests(names: list[str]) -> bool:
    is_batch = "body" in names and ("url" in names or "customid" in names)
    return is_batch or any(name in names for name in REQUEST_TEXT_FIELDS)


def _header(text: Text) -> Header | None:
    header = find_header(text, lambda names: any(name in names for name in CHAT_FIELDS + PROMPT_FIELDS))
    if header is None and (text.suffix in _TABLE_SUFFIXES or _COLUMN_NAMES.match(text.head)):
        header = find_header(text, _holds_requests)
    if header is None or text.suffix in _TABLE_SUFFIXES:
        return header
    # Without the file name's word for it, a sentence that holds ", question," must not pass for a header.
    *above, written = text.head.split("\n", header.line)[: header.line]
    if len(header.names) == 1:
        return None if "".join(above).strip() else header
    return (
        header if re.fullmatch(r"[^,;|\t?!]{0,40}([,;|\t][^,;|\t?!]{0,40})+", written) and ", " not in written else None
    )


def _csv_record(names: list[str], cells: list[str]) -> dict[str, Any]:
    return {_REQUEST_FIELD_NAMES.get(name, name): cell for name, cell in zip(names, cells, strict=False)}


def _parquet_records(file: Parquet, records: Records) -> Iterator[tuple[int, dict[str, Any]]]:
    # The id of a prompt marks a layout.
    used = [column for column in file.columns if is_read(column) or plain_name(column) == "promptid"]
    if not _holds_requests(list(map(plain_name, used))):
        raise BadInput(f"found the columns {quote(file.columns)}; name one prompt, messages, conversations or turns")
    records.leave_out([column for column in file.columns if column not in used])
    return file.rows(used)


def _records(text: Text) -> tuple[str, Iterator[tuple[int, dict[str, Any]]]]:
    if is_json(text) or text.suffix in (".json", ".jsonl", ".ndjson"):
        return "JSON", read_objects(text)
    if header := _header(text):
        rows = read_table(text, header, [name for name in header.names if name in FIELDS or name == "body"])
        return "CSV", ((line, _csv_record(header.names, cells)) for line, cells in rows)
    if text.head.strip() and (
        text.suffix in _TABLE_SUFFIXES or (text.suffix != ".txt" and _COLUMN_NAMES.match(text.head))
    ):
        first = text.head.strip().partition("\n")[0]
        raise BadInput(f"line 1: found {quote(first)}; a CSV file needs a column named {' or '.join(PROMPT_FIELDS)}")
    lines = enumerate(map(str.strip, text.lines()), 1)
    return "text", ((line, {"prompt": written}) for line, written in lines if written)


def _notes(records: Records, kept: int, sendable: int) -> list[str]:
    notes = {
        f"A uniform sample of {kept:,} of the {sendable:,} rows is used.": kept < sendable,
        f"Output lengths are estimated from the answers, at {BYTES_PER_TOKEN} bytes a token.": records.estimated,
        f"These fields are not used: {', '.join(map(quote, records.unused))}.": records.unused,
    }
    return [note for note, applies in notes.items() if applies]


def read_prompts(location: str, seed: int, keep_bytes: int = KEEP_BYTES, conversations: bool = False) -> Prompts:
    """Checks every row and keeps a sample.

    A row of `messages` is one request that carries its history. With conversations, one that ends in an answer is
    played from its first user turn instead, as ShareGPT always is.
    """
    records, sample, skips, total = Records(conversations), _Sample(seed, keep_bytes), Skips(), 0
    with open_file(location) as file:
        container, found = ("Parquet", _parquet_records(file, records)) if isinstance(file, Parquet) else _records(file)
        for line, record in found:
            total += 1
            try:
                sample.offer(records.row(record, line), line)
            except Unsendable as reason:
                skips.add(str(reason), line)
        rows, skipped = sample.rows(), skips.summary()
        if not rows:
            raise BadInput("no row can be sent: " + ("; ".join(map(str, skipped)) or "the file has none"))
    notes = _notes(records, len(rows), total - sum(kind.count for kind in skipped))
    form = records.format if container == "JSON" else container
    return Prompts(rows, total, form, sample.digest.hexdigest(), skipped, notes)
