"""Streams the rows of a Parquet file, reading only the columns that are asked for."""

from collections.abc import Iterator
from typing import IO, Any

from latbench.errors import BadInput

PARQUET_MAGIC = b"PAR1"
_BATCH_BYTES = 2**20
_MAX_BATCH_ROWS = 1024


def _without_nulls(value: Any) -> Any:
    """A column has one schema, so each object in it has the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [_without_nulls(item) for item in value]
    return value


def _damage_error(error: Exception) -> BadInput:
    cause = " ".join(str(error).split())[:200]
    return BadInput(f"the Parquet data is damaged or cut short ({cause}); copy the file again")


class Parquet:
    def __init__(self, file: IO[bytes]) -> None:
        # Imported here because it takes time and memory that most commands, and all workers, have no use for.
        import pyarrow.parquet

        self._errors = (pyarrow.ArrowException, OSError, ValueError, OverflowError)
        try:
            self._file = pyarrow.parquet.ParquetFile(file, buffer_size=_BATCH_BYTES, pre_buffer=False)
            self.columns: list[str] = self._file.schema_arrow.names
            self.row_count: int = self._file.metadata.num_rows
        except self._errors as error:
            raise _damage_error(error) from None

    def unpacked_bytes(self) -> int:
        """The size that the file states, in which values that repeat count once."""
        metadata = self._file.metadata
        return sum(metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups))

    def rows(self, columns: list[str]) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each row with its number, from 1."""
        number = 0
        try:
            for batch in self._batches(columns):
                for row in _in_microseconds(batch).to_pylist():
                    number += 1
                    yield number, _without_nulls(row)
        except self._errors as error:
            raise _damage_error(error) from None

    def _batches(self, columns: list[str]) -> Iterator[Any]:
        """About _BATCH_BYTES each. A group's first row is measured too, as repeated values take no space on disk."""
        for index in range(self._file.num_row_groups):
            group = self._file.metadata.row_group(index)
            options = {"row_groups": [index], "columns": columns, "use_threads": False}
            first = next(self._file.iter_batches(1, **options), None)
            if first is not None:
                row_bytes = max(group.total_byte_size // max(group.num_rows, 1), first.nbytes, 1)
                batch_rows = min(max(_BATCH_BYTES // row_bytes, 1), _MAX_BATCH_ROWS)
                yield from self._file.iter_batches(batch_rows, **options)


def _in_microseconds(batch: Any) -> Any:
    """pandas writes times in nanoseconds, which Python's datetime cannot hold."""
    import pyarrow

    def microsecond_type(column_type: Any) -> Any:
        if pyarrow.types.is_timestamp(column_type):
            return pyarrow.timestamp("us")  # Without a zone, the times are in UTC.
        if pyarrow.types.is_list(column_type) or pyarrow.types.is_large_list(column_type):
            return pyarrow.large_list(microsecond_type(column_type.value_type))
        if pyarrow.types.is_struct(column_type):
            return pyarrow.struct([(field.name, microsecond_type(field.type)) for field in column_type])
        return column_type

    if not any("timestamp[" in str(field.type) for field in batch.schema):
        return batch
    return batch.cast(
        pyarrow.schema([(field.name, microsecond_type(field.type)) for field in batch.schema]), safe=False
    )
