"""Reads a prompt file of any size into a sample of bounded size."""

import hashlib
import heapq
import random
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from latbench.datasets.conversations import (
    CHAT_FIELDS,
    FIELDS,
    PROMPT_FIELDS,
    REQUEST_TEXT_FIELDS,
    RowConverter,
    is_used_column,
)
from latbench.datasets.objects import is_json, read_objects
from latbench.datasets.parquet import Parquet
from latbench.datasets.rows import BYTES_PER_TOKEN, Prompts, Row, SkipCounter, Unsendable
from latbench.datasets.source import Text, open_file, quote
from latbench.datasets.tables import Header, find_header, plain_name, read_table
from latbench.errors import BadInput

KEEP_BYTES = 24_000_000
_ROW_OVERHEAD_BYTES = 128  # Bounds the memory of very short rows, too.
_TABLE_SUFFIXES = (".csv", ".tsv")
_REQUEST_FIELD_NAMES = {"toolchoice": "tool_choice", "responseformat": "response_format"}
_COLUMN_NAMES = re.compile(r'\s*"?[A-Za-z_][\w.-]*"?(?:[,;\t|]"?[A-Za-z_][\w .-]{0,30}"?)+\n')
_Records = Iterator[tuple[int, dict[str, Any]]]
"""Each record, with its line."""


class _RowSampler:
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
        rank = self._rank()
        if rank < self._cutoff:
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


def _csv_header(text: Text) -> Header | None:
    header = find_header(text, lambda names: any(name in names for name in CHAT_FIELDS + PROMPT_FIELDS))
    if header is None and (text.suffix in _TABLE_SUFFIXES or _COLUMN_NAMES.match(text.head)):
        header = find_header(text, _holds_requests)
    if header is None or text.suffix in _TABLE_SUFFIXES:
        return header
    # Unless the file's name says that it is a table, a sentence with ", question," must not count as a header.
    *above, line_text = text.head.split("\n", header.line)[: header.line]
    if len(header.names) == 1:
        return None if "".join(above).strip() else header
    has_short_names = re.fullmatch(r"[^,;|\t?!]{0,40}([,;|\t][^,;|\t?!]{0,40})+", line_text)
    return header if has_short_names and ", " not in line_text else None


def _csv_record(names: list[str], cells: list[str]) -> dict[str, Any]:
    return {_REQUEST_FIELD_NAMES.get(name, name): cell for name, cell in zip(names, cells, strict=False)}


def _parquet_records(file: Parquet, converter: RowConverter) -> _Records:
    # A prompt_id column marks MT-Bench's layout.
    used = [column for column in file.columns if is_used_column(column) or plain_name(column) == "promptid"]
    if not _holds_requests(list(map(plain_name, used))):
        raise BadInput(f"found the columns {quote(file.columns)}; name one prompt, messages, conversations or turns")
    converter.note_unused([column for column in file.columns if column not in used])
    return file.rows(used)


def _text_records(text: Text) -> tuple[str, _Records]:
    """The file's type, and its records."""
    if is_json(text) or text.suffix in (".json", ".jsonl", ".ndjson"):
        return "JSON", read_objects(text)
    if header := _csv_header(text):
        rows = read_table(text, header, [name for name in header.names if name in FIELDS or name == "body"])
        return "CSV", ((line, _csv_record(header.names, cells)) for line, cells in rows)
    looks_like_table = text.suffix in _TABLE_SUFFIXES or (text.suffix != ".txt" and _COLUMN_NAMES.match(text.head))
    if looks_like_table and text.head.strip():
        first = text.head.strip().partition("\n")[0]
        raise BadInput(f"line 1: found {quote(first)}; a CSV file needs a column named {' or '.join(PROMPT_FIELDS)}")
    lines = enumerate(map(str.strip, text.lines()), 1)
    return "text", ((line, {"prompt": line_text}) for line, line_text in lines if line_text)


def _notes(converter: RowConverter, kept: int, sendable: int) -> list[str]:
    notes = []
    if kept < sendable:
        notes.append(f"A uniform sample of {kept:,} of the {sendable:,} rows is used.")
    if converter.estimated:
        notes.append(f"Output lengths are estimated from the answers, at {BYTES_PER_TOKEN} bytes a token.")
    if converter.unused:
        notes.append(f"These fields are not used: {', '.join(map(quote, converter.unused))}.")
    return notes


def read_prompts(location: str, seed: int, keep_bytes: int = KEEP_BYTES, conversations: bool = False) -> Prompts:
    """Checks every row and keeps a sample.

    A row of `messages` is one request that carries its history. With conversations, one that ends in an answer is
    played from its first user turn instead, as ShareGPT always is.
    """
    converter = RowConverter(conversations)
    sampler = _RowSampler(seed, keep_bytes)
    skips = SkipCounter()
    total = 0
    with open_file(location) as file:
        if isinstance(file, Parquet):
            file_type, records = "Parquet", _parquet_records(file, converter)
        else:
            file_type, records = _text_records(file)
        for line, record in records:
            total += 1
            try:
                sampler.offer(converter.row(record, line), line)
            except Unsendable as reason:
                skips.add(str(reason), line)
        rows = sampler.rows()
        skipped = skips.summary()
        if not rows:
            raise BadInput("no row can be sent: " + ("; ".join(map(str, skipped)) or "the file has none"))
    sendable = total - sum(each.count for each in skipped)
    notes = _notes(converter, len(rows), sendable)
    format_name = converter.format if file_type == "JSON" else file_type
    return Prompts(rows, total, format_name, sampler.digest.hexdigest(), skipped, notes)
