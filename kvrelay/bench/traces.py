"""Reads request traces: Azure's LLM inference CSV, and Mooncake's JSON lines."""

import csv
import json
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from kvrelay.errors import StartError

BLOCK_TOKENS = 512  # what each of Mooncake's hash ids stands for
_AZURE_COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
_DELIMITERS = ",;\t"
# A line of only these is empty. A spreadsheet writes the delimiters of an empty row, and some
# Windows programs end a file with Ctrl-Z.
_BLANK_CHARACTERS = " \x1a" + _DELIMITERS
# A spreadsheet may write 396 as 396.0 or 3.96E+02. 1.000 is refused, as it may mean a thousand.
_NUMBER = re.compile(r"\d+(\.00?)?|\d+(\.\d+)?[eE]\+?\d+")
_MAX_TOKENS = 10_000_000


@dataclass(frozen=True)
class Arrival:
    """One request of a trace."""

    at_s: float
    input_tokens: int
    output_tokens: int
    # Two prompts that have the same id are equal up to the end of that block.
    hash_ids: tuple[int, ...] = ()


class _Line(NamedTuple):
    number: int
    text: str


def read_trace(path: Path) -> list[Arrival]:
    """Returns the requests in order of time. The content shows which format the file has."""
    text = _read_text(path)
    lines = [
        _Line(number, line)
        for number, line in enumerate(text.splitlines(), start=1)
        if line.strip(_BLANK_CHARACTERS)
    ]
    parse: Callable[[str], Arrival]
    if text.lstrip().startswith("{"):
        parse = _parse_mooncake_record
    else:
        header = _find_azure_header(path, lines)
        parse = header.parse_row
        lines = [line for line in lines if line.number > header.line_number]
    if not lines:
        raise StartError(f"{path} holds no requests.")

    arrivals = []
    for line in lines:
        try:
            arrivals.append(parse(line.text))
        except (ValueError, csv.Error) as error:
            raise StartError(f"{path}, line {line.number}: {error}") from None
    return sorted(arrivals, key=lambda arrival: arrival.at_s)


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise StartError(f"Cannot read the trace {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise StartError(f"The trace {path} is not UTF-8 text. Save it as UTF-8.") from None


@dataclass(frozen=True)
class _AzureHeader:
    """The header of an Azure trace, which says how to parse the rows below it."""

    line_number: int
    delimiter: str
    columns: list[str]  # in lower case

    def parse_row(self, line: str) -> Arrival:
        row = _split_row(line, self.delimiter)
        if any(row[len(self.columns) :]):
            raise ValueError(f"it has {len(row)} values, and the header has {len(self.columns)}.")
        cells = dict(zip(self.columns, row, strict=False))

        def token_count(column: str) -> int:
            cell = cells.get(column.lower(), "")
            return _token_count(column, float(cell) if _NUMBER.fullmatch(cell) else cell)

        return Arrival(
            at_s=_parse_timestamp(cells.get("timestamp", "")),
            input_tokens=token_count("ContextTokens"),
            output_tokens=token_count("GeneratedTokens"),
        )


def _find_azure_header(path: Path, lines: Sequence[_Line]) -> _AzureHeader:
    """Returns the first line that names all the columns. An export may have a title above it."""
    required = {column.lower() for column in _AZURE_COLUMNS}
    for line in lines:
        text = line.text.lower()
        may_be_header = "contexttokens" in text and len(text) < csv.field_size_limit()
        if not may_be_header:
            continue
        for delimiter in _DELIMITERS:
            columns = _split_row(text, delimiter)
            if required.issubset(columns):
                return _AzureHeader(line.number, delimiter, columns)
    raise StartError(
        f"{path} is neither an Azure trace (CSV with the columns {', '.join(_AZURE_COLUMNS)}) "
        "nor a Mooncake trace (a JSON object on each line)."
    )


def _split_row(line: str, delimiter: str) -> list[str]:
    (row,) = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
    return [cell.strip() for cell in row]


def _parse_timestamp(text: str) -> float:
    """Returns seconds since the epoch. A time without a zone is in UTC."""
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(f"TIMESTAMP is {text!r}, not like 2023-11-16 18:15:46.68.") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _parse_mooncake_record(line: str) -> Arrival:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, dict):
        raise ValueError("it is not one whole JSON object.")
    # Types are compared exactly, because isinstance would take true and false for numbers.
    at_ms: Any = record.get("timestamp")
    if type(at_ms) not in (int, float) or not math.isfinite(at_ms):
        raise ValueError(f"timestamp is {at_ms!r}, not a number of milliseconds.")
    hash_ids = record.get("hash_ids", [])
    if not isinstance(hash_ids, list) or any(type(hash_id) is not int for hash_id in hash_ids):
        raise ValueError("hash_ids is not a list of whole numbers.")
    return Arrival(
        at_s=at_ms / 1000,
        input_tokens=_token_count("input_length", record.get("input_length")),
        output_tokens=_token_count("output_length", record.get("output_length")),
        hash_ids=tuple(hash_ids),
    )


def _token_count(name: str, value: object) -> int:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value) is not int or not 0 <= value <= _MAX_TOKENS:
        raise ValueError(f"{name} is {value!r}, not a whole number up to {_MAX_TOKENS}.")
    return value
