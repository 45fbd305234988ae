"""A batch's lines, and where each line's row is.

All of it is kept in a temporary SQLite database, which moves to a file without a name once it
outgrows its cache. So memory does not grow with the batch, the input is read only once and may be a
pipe, and editing the input does not disturb a run.
"""

import json
import sqlite3
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from kvrelay.batch.lines import BadLine, Request, duplicate

# A custom_id and a cause are stored as JSON, since SQLite refuses a string with a lone surrogate.
_SCHEMA = """
    CREATE TABLE lines (line INTEGER PRIMARY KEY, custom_id, code, cause, url, body);
    CREATE UNIQUE INDEX requests ON lines (custom_id) WHERE code IS NULL;
    CREATE TABLE places (line INTEGER PRIMARY KEY, start, size);
    CREATE TABLE held_rows (line INTEGER PRIMARY KEY, data);
"""


class Place(NamedTuple):
    """A row's bytes in the output file."""

    start: int
    size: int


class Ledger:
    def __init__(self, entries: Iterable[Request | BadLine]) -> None:
        self.line_count = 0
        self.bad_count = 0
        self.first_bad_line: BadLine | None = None
        self._database = sqlite3.connect("")
        self._database.executescript(_SCHEMA)
        for entry in entries:
            self.line_count += 1
            if isinstance(entry, BadLine):
                self._add_bad_line(entry)
            elif first := self.find(entry.custom_id):
                self._add_bad_line(duplicate(entry, first.line))
            else:
                self._add_request(entry)

    def close(self) -> None:
        self._database.close()

    def find(self, custom_id: object) -> Request | None:
        query = "SELECT line, url, body FROM lines WHERE custom_id = ? AND code IS NULL"
        for line, url, body in self._database.execute(query, (json.dumps(custom_id),)).fetchall():
            return Request(line, str(custom_id), url, body)
        return None

    def line_numbers(self) -> Iterator[int]:
        for (line,) in self._database.execute("SELECT line FROM lines ORDER BY line"):
            yield line

    def lines_without_rows(self) -> Iterator[Request | BadLine]:
        query = "SELECT * FROM lines WHERE line NOT IN (SELECT line FROM places) ORDER BY line"
        for line, custom_id, code, cause, url, body in self._database.execute(query):
            if code:
                yield BadLine(line, json.loads(custom_id), code, json.loads(cause))
            else:
                yield Request(line, json.loads(custom_id), url, body)

    def place(self, line: int, place: Place) -> None:
        self._database.execute("REPLACE INTO places VALUES (?, ?, ?)", (line, *place))

    def placed_count(self) -> int:
        return int(self._database.execute("SELECT count(*) FROM places").fetchone()[0])

    def places(self) -> Iterator[Place]:
        """Yields them in the order of the input."""
        for start, size in self._database.execute("SELECT start, size FROM places ORDER BY line"):
            yield Place(start, size)

    def pack_places(self) -> None:
        """Records that the rows now lie one after the other, in the order of the input."""
        self._database.executescript("""
            CREATE TABLE packed (line INTEGER PRIMARY KEY, start, size);
            INSERT INTO packed SELECT line, sum(size) OVER (ORDER BY line) - size, size FROM places;
            DELETE FROM places;
            INSERT INTO places SELECT * FROM packed;
            DROP TABLE packed;
        """)

    def hold(self, line: int, data: bytes) -> None:
        """Keeps a row that has to wait for an earlier one."""
        self._database.execute("INSERT INTO held_rows VALUES (?, ?)", (line, data))

    def take_held(self, line: int) -> bytes | None:
        found = self._database.execute("SELECT data FROM held_rows WHERE line = ?", (line,))
        for (data,) in found.fetchall():
            self._database.execute("DELETE FROM held_rows WHERE line = ?", (line,))
            return bytes(data)
        return None

    def all_held(self) -> Iterator[bytes]:
        for (data,) in self._database.execute("SELECT data FROM held_rows ORDER BY line"):
            yield data

    def _add_request(self, request: Request) -> None:
        self._database.execute(
            "INSERT INTO lines (line, custom_id, url, body) VALUES (?, ?, ?, ?)",
            (request.line, json.dumps(request.custom_id), request.url, request.body),
        )

    def _add_bad_line(self, bad: BadLine) -> None:
        self.bad_count += 1
        self.first_bad_line = self.first_bad_line or bad
        self._database.execute(
            "INSERT INTO lines (line, custom_id, code, cause) VALUES (?, ?, ?, ?)",
            (bad.line, json.dumps(bad.custom_id), bad.code, json.dumps(bad.cause)),
        )
