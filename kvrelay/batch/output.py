"""Where a batch's rows go: to a file, from which a later run can go on, or to a stream."""

import fcntl
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from io import FileIO
from pathlib import Path
from typing import Protocol

from kvrelay.batch.ledger import Ledger, Place
from kvrelay.batch.rows import Row, begins_like_a_row, read_saved_row
from kvrelay.errors import StartError

_MAX_ROW_BYTES = 1 << 30


@dataclass
class Earlier:
    """What earlier runs have left in the output."""

    answers: int = 0
    # These answer a request that the input no longer has, or come from another model.
    stale_answers: int = 0
    first_stale: str = ""  # a sentence that says why


class Output(Protocol):
    can_resume: bool
    is_terminal: bool

    def read_earlier(self, model: str) -> Earlier:
        """Tells the ledger which lines have their answers already. It changes no file."""

    def begin(self) -> None:
        """Removes all but those answers, so that no line will have two rows."""

    def write(self, row: Row) -> None: ...

    def finish(self) -> None:
        """Is called once every line has its row."""

    def close(self) -> None: ...


def open_output(name: str, ledger: Ledger) -> Output:
    path = Path(name)
    with _writing(name):
        # Even if the shell has sent standard output to a file, that file is not ours to replace.
        if name == "-" or is_same_file(path, sys.stdout.fileno()):
            return StreamOutput(name, FileIO(sys.stdout.fileno(), "w", closefd=False), ledger)
        if is_same_file(path, sys.stderr.fileno()):
            return StreamOutput(name, FileIO(sys.stderr.fileno(), "w", closefd=False), ledger)
        if path.exists() and not path.is_file():
            return StreamOutput(name, FileIO(path, "w"), ledger)
        return FileOutput(name, ledger)


def is_same_file(path: Path, fd: int) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(fd))
    except OSError:
        return False


class FileOutput:
    """Appends each row as it finishes, and puts the rows in the input's order at the end.

    Rows are moved or removed only by making a whole copy, which then takes the file's name. So the
    file holds every answer at every moment.
    """

    can_resume = True
    is_terminal = False

    def __init__(self, name: str, ledger: Ledger) -> None:
        self._name = name
        self._ledger = ledger
        self._path = Path(name).resolve()  # A symbolic link stays one.
        self._copy_path = self._path.with_name(f".{self._path.name}.kvrelay")
        self._remove_if_empty = not self._path.exists()
        self._file = self._open_locked(self._path)
        self._size = os.fstat(self._file.fileno()).st_size
        self._lacks_line_feed = False  # after the last answer, which is otherwise whole
        if not os.access(self._path.parent, os.W_OK):
            raise StartError(
                f"Cannot write to the folder of {name}, where its rows are put in order."
            )

    def read_earlier(self, model: str) -> Earlier:
        earlier = Earlier()
        has_rows = False
        for number, place, data in self._saved_lines():
            row = read_saved_row(data)
            if row is None:
                self._check_is_harmless(number, data, follows_a_row=has_rows)
                continue
            has_rows = True
            if not row.is_answer:
                continue  # Its line is tried again: the line or the server may have been mended.
            request = self._ledger.find(row.custom_id)
            if request and row.answers(request, model):
                if not data.endswith(b"\n"):
                    self._lacks_line_feed = True
                    place = Place(place.start, place.size + 1)
                self._ledger.place(request.line, place)
            else:
                earlier.stale_answers += 1
                earlier.first_stale = earlier.first_stale or row.why_stale(request, model)
        earlier.answers = self._ledger.placed_count()
        return earlier

    def begin(self) -> None:
        self._remove_if_empty = False
        kept_bytes = 0
        kept_end = 0
        for place in self._ledger.places():
            kept_bytes += place.size
            kept_end = max(kept_end, place.start + place.size)
        with _writing(self._name):
            if self._lacks_line_feed:
                _write_all(self._file, b"\n")
                self._size += 1
            if kept_bytes < kept_end:
                self._rewrite()
                self._ledger.pack_places()
            elif kept_end < self._size:
                self._file.truncate(kept_end)  # Unlike a copy, this works on a disk that is full.
                self._size = kept_end

    def write(self, row: Row) -> None:
        with _writing(self._name):
            try:
                _write_all(self._file, row.data)
            except OSError:
                with suppress(OSError):
                    self._file.truncate(self._size)  # This removes the part that did fit.
                raise
        self._ledger.place(row.line, Place(self._size, len(row.data)))
        self._size += len(row.data)

    def finish(self) -> None:
        try:
            if self._is_in_order():
                os.fsync(self._file.fileno())
            else:
                self._rewrite()
        except OSError as error:
            raise StartError(
                f"{self._name} has every row, but they cannot be put in the input's order: "
                f"{error.strerror}."
            ) from None

    def close(self) -> None:
        if self._remove_if_empty and not self._size:
            self._path.unlink(missing_ok=True)
        self._file.close()

    def _open_locked(self, path: Path) -> FileIO:
        file = FileIO(path, "a+")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # Another run may have put its copy in this file's place just now.
            is_taken = not is_same_file(path, file.fileno())
        except BlockingIOError:
            is_taken = True
        except OSError:  # Some network file systems have no locks.
            is_taken = False
        if is_taken:
            file.close()
            raise StartError(f"Another run is writing to {self._name}.")
        return file

    def _saved_lines(self) -> Iterator[tuple[int, Place, bytes]]:
        with _writing(self._name), self._path.open("rb") as file:
            start = 0
            for number, data in enumerate(iter(lambda: file.readline(_MAX_ROW_BYTES), b""), 1):
                yield number, Place(start, len(data)), data
                start += len(data)

    def _check_is_harmless(self, number: int, data: bytes, *, follows_a_row: bool) -> None:
        """Raises StartError unless this line is blank, or is a row that a run left unfinished."""
        is_last = not data.endswith(b"\n")
        is_torn = is_last and (follows_a_row or begins_like_a_row(data))
        if data.strip() and not is_torn:
            raise StartError(
                f"{self._name} exists, and its line {number} is not a row of `kvrelay run-batch`. "
                "Remove the file, or give another -o."
            )

    def _is_in_order(self) -> bool:
        end = 0
        for place in self._ledger.places():
            if place.start != end:
                return False
            end += place.size
        return True

    def _rewrite(self) -> None:
        """Replaces the file with one that has only the ledger's rows, in the input's order."""
        self._copy_path.unlink(missing_ok=True)  # A run that was killed may have left one.
        self._copy_path.touch(mode=0o600, exist_ok=False)
        copy = self._open_locked(self._copy_path)
        try:
            for place in self._ledger.places():
                _write_all(copy, os.pread(self._file.fileno(), place.size, place.start))
            with suppress(OSError):  # Some file systems have no modes.
                self._copy_path.chmod(stat.S_IMODE(os.fstat(self._file.fileno()).st_mode))
            os.fsync(copy.fileno())
            self._copy_path.replace(self._path)
        except BaseException:
            copy.close()
            self._copy_path.unlink(missing_ok=True)
            raise
        self._file.close()
        self._file = copy
        self._size = os.fstat(copy.fileno()).st_size


class StreamOutput:
    """Writes to a pipe or a device. A row waits in the ledger until all before it are written."""

    can_resume = False

    def __init__(self, name: str, file: FileIO, ledger: Ledger) -> None:
        self.is_terminal = file.isatty()
        self._name = name
        self._file = file
        self._ledger = ledger
        self._lines = ledger.line_numbers()
        self._next_line = next(self._lines, None)
        self._is_broken = False

    def read_earlier(self, model: str) -> Earlier:
        return Earlier()

    def begin(self) -> None:
        pass

    def write(self, row: Row) -> None:
        self._ledger.hold(row.line, row.data)
        while self._next_line and (data := self._ledger.take_held(self._next_line)):
            self._send(data)
            self._next_line = next(self._lines, None)

    def finish(self) -> None:
        pass

    def close(self) -> None:
        """Writes the rows that an interrupted run has finished, though earlier ones are missing."""
        with self._file:
            if not self._is_broken:
                for data in self._ledger.all_held():
                    self._send(data)

    def _send(self, data: bytes) -> None:
        self._is_broken = True  # It stays so if the write fails or is interrupted.
        with _writing(self._name):
            _write_all(self._file, data)
        self._is_broken = False


def _write_all(file: FileIO, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(file.fileno(), rest) :]


@contextmanager
def _writing(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StartError(f"Cannot write to {name}: {error.strerror}.") from None
