"""One run of a batch: read the input, find what is answered already, and send the rest."""

import asyncio
import os
import resource
import stat
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import BinaryIO, NoReturn

from kvrelay.batch.flags import BatchConfig
from kvrelay.batch.ledger import Ledger
from kvrelay.batch.lines import BadLine, Request, read_lines
from kvrelay.batch.output import Output, is_same_file, open_output
from kvrelay.batch.progress import Progress, counted
from kvrelay.batch.rows import Row, row_of_bad_line, row_of_reply
from kvrelay.batch.server import Endpoint, Server
from kvrelay.errors import StartError

_MAX_OPEN_BYTES = 128 << 20  # of the bodies of all open requests
_TICK_S = 1.0


@contextmanager
def open_batch(config: BatchConfig, progress: Progress) -> Iterator["Batch"]:
    """Reads the input and opens the output. Raises StartError if either cannot be used."""
    with (
        closing(_read_input(config)) as ledger,
        closing(open_output(config.output_file, ledger)) as output,
    ):
        yield Batch(config, ledger, output, progress)


class Batch:
    """Call `resume`, then `answer`, and then `finish`."""

    def __init__(
        self, config: BatchConfig, ledger: Ledger, output: Output, progress: Progress
    ) -> None:
        self._config = config
        self._ledger = ledger
        self._output = output
        self._progress = progress
        self._model = ""
        self._open_requests = 0
        self._open_bytes = 0
        self._request_closed = asyncio.Event()
        self.has_begun = False
        progress.total = ledger.line_count

    @property
    def needs_server(self) -> bool:
        return self._progress.answers + self._ledger.bad_count < self._ledger.line_count

    def resume(self, model: str) -> None:
        """Finds the answers that `model` has given in earlier runs, and says what is left."""
        self._model = model
        output_name = self._config.output_file
        earlier = self._output.read_earlier(model)
        self._progress.earlier_answers = earlier.answers
        stale = counted(earlier.stale_answers, "stale answer")
        if earlier.stale_answers and not self._config.drop_stale:
            raise StartError(
                f"{output_name} has {stale} from an earlier run. {earlier.first_stale} "
                "Add --drop-stale to remove such answers and go on, or give another -o."
            )

        say = self._progress.say
        say(f"{self._config.input_file} has {counted(self._ledger.line_count, 'line')}.")
        if bad := self._ledger.first_bad_line:
            count = self._ledger.bad_count
            say(f"{count:,} of them cannot be sent. The first is line {bad.line}: {bad.cause}")
        if earlier.answers:
            kept = counted(earlier.answers, "answer")
            say(f"Keeping {kept} that {output_name} has already. To start afresh, remove it.")
        if earlier.stale_answers:
            say(f"Dropping {stale}.")

    async def answer(self, endpoint: Endpoint | None) -> None:
        """Gives every line its row. `endpoint` may be None unless `needs_server`."""
        self._output.begin()
        self.has_begun = True
        with self._progress.running(with_bar=not self._output.is_terminal):
            if endpoint:
                await self._answer_with(endpoint)
            else:
                for entry in self._ledger.lines_without_rows():
                    assert isinstance(entry, BadLine)
                    self._write(row_of_bad_line(entry))

    def finish(self) -> None:
        """Raises StartError if the rows are there, but the run cannot be called a success."""
        self._output.finish()
        progress = self._progress
        progress.summarize(self._config.output_file if self._output.can_resume else "The output")
        if progress.server_failures:
            raise StartError(f"The server failed on {counted(progress.server_failures, 'line')}.")
        if progress.errors and not progress.answers:
            raise StartError("No line was answered.")

    def how_to_go_on(self) -> str:
        progress = self._progress
        so_far = f"{progress.answers:,} of {counted(progress.total, 'line')}"
        if not self._output.can_resume:
            return f"{so_far} were answered. Only a run that writes to a file can be resumed."
        return (
            f"{self._config.output_file} has the answers to {so_far}. "
            "Run the same command again to go on."
        )

    async def _answer_with(self, endpoint: Endpoint) -> None:
        open_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        max_inflight = min(self._config.inflight_limit, open_files // 2)
        server = Server(endpoint, max_inflight, self._config.patience_s, self._progress.say)
        try:
            async with asyncio.TaskGroup() as background:
                watching = background.create_task(server.watch())
                ticking = background.create_task(self._keep_ticking())
                await self._send_all(server, max_inflight)
                watching.cancel()
                ticking.cancel()
        except ExceptionGroup as errors:
            raise _first_error(errors) from None
        finally:
            await server.close()

    async def _send_all(self, server: Server, max_inflight: int) -> None:
        async with asyncio.TaskGroup() as requests:
            for entry in self._ledger.lines_without_rows():
                if isinstance(entry, BadLine):
                    self._write(row_of_bad_line(entry))
                else:
                    while self._open_requests >= max_inflight or self._open_bytes > _MAX_OPEN_BYTES:
                        self._request_closed.clear()
                        await self._request_closed.wait()
                    self._open_requests += 1
                    self._open_bytes += len(entry.body)
                    requests.create_task(self._send(server, entry))
                await asyncio.sleep(0)  # Replies that have come are written before more is sent.

    async def _send(self, server: Server, request: Request) -> None:
        reply = await server.send(request)
        self._write(row_of_reply(request, reply, self._model))
        self._open_requests -= 1
        self._open_bytes -= len(request.body)
        self._request_closed.set()

    def _write(self, row: Row) -> None:
        self._output.write(row)
        self._progress.count(row)

    async def _keep_ticking(self) -> NoReturn:
        while True:
            await asyncio.sleep(_TICK_S)
            self._progress.tick()


def _read_input(config: BatchConfig) -> Ledger:
    name = config.input_file
    try:
        with nullcontext(sys.stdin.buffer) if name == "-" else Path(name).open("rb") as file:
            _refuse_input_as_output(file, config.output_file)
            return Ledger(read_lines(file))
    except OSError as error:
        raise StartError(f"Cannot read {name}: {error.strerror}.") from None


def _refuse_input_as_output(input_file: BinaryIO, output_name: str) -> None:
    output_path = Path("/dev/stdout" if output_name == "-" else output_name)
    # A terminal may well be both.
    is_file = stat.S_ISREG(os.fstat(input_file.fileno()).st_mode)
    if is_file and is_same_file(output_path, input_file.fileno()):
        raise StartError("The input and the output are the same file. Give another -o.")


def _first_error(error: Exception) -> Exception:
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    return error
