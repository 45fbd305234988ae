"""How a service's process starts, reports and ends."""

import asyncio
import gc
import json
import logging
import os
import select
import signal
import sys
import threading
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn

import uvloop

from kvrelay.errors import StartError
from kvrelay.preflight.environment.fatal_log import (
    REPORT_FD_VARIABLE,
    root_cause,
    write_termination_log,
)
from kvrelay.services.runtime import open_files
from kvrelay.services.telemetry import logs

_STOP_TIMEOUT_S = 1.0
_ALIVE_S = 2.0

logger = logging.getLogger(__name__)


class Reporter(logging.Handler):
    """Tells the supervisor, if there is one, how the service is doing: a JSON line an event."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._fd = int(os.environ.pop(REPORT_FD_VARIABLE, -1))
        self._percent = 0
        self.on_failure: Callable[[str], None] = lambda cause: None
        self._terminated: asyncio.Event | None = None

    def progress(self, fraction: float) -> None:
        if int(fraction * 100) > self._percent:
            self._percent = int(fraction * 100)
            self._send("progress", str(self._percent))
            if self._percent % 25 == 0:
                logger.info("Loading weights: %d%%", self._percent)

    def ready(self, address: str) -> None:
        gc.freeze()  # or each full collection would walk all that was imported, and stall streams
        logger.info("Ready at %s", address)
        self._send("ready", address)
        if self._fd >= 0:
            self._say_alive()

    def terminated(self) -> Coroutine[Any, Any, object]:
        """Waits for SIGTERM. From this call on, the first one leaves the service to end itself."""
        self._terminated = asyncio.Event()
        return self._terminated.wait()

    def terminate(self) -> bool:
        """Returns whether the service will now drain."""
        if self._terminated is None or self._terminated.is_set():
            return False
        self._terminated.set()
        return True

    def emit(self, record: logging.LogRecord) -> None:
        self._send("warning", record.getMessage())

    def finish(self) -> NoReturn:
        _exit(0)

    def fail(self, error: BaseException | None) -> NoReturn:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, StartError):
            logs.fatal_log(cause := str(error))
        else:
            logs.fatal_log(cause := root_cause(error), error)
        self._send("failed", cause)
        self.on_failure(cause)
        if self._fd < 0:
            write_termination_log(f"kvrelay: {cause}")
        _exit(1)

    def _say_alive(self) -> None:
        self._send("alive", "")
        asyncio.get_running_loop().call_later(_ALIVE_S, self._say_alive)

    def _send(self, kind: str, text: str) -> None:
        # A supervisor that is suspended lets the pipe fill up, which must not block the service.
        if self._fd >= 0 and _is_writable(self._fd):
            os.write(self._fd, json.dumps({"kind": kind, "text": text}).encode() + b"\n")


def run_service(main: Callable[[Reporter], Coroutine[Any, Any, None]]) -> NoReturn:
    """Runs until SIGINT or SIGTERM. An error in any thread or callback ends the process, because a
    service that has lost one of its parts would look healthy and serve nothing.
    """
    reporter = Reporter()
    logging.getLogger("kvrelay").addHandler(reporter)
    threading.excepthook = lambda failure: reporter.fail(failure.exc_value)

    def on_loop_error(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if "handle" in context and "exception" in context:
            reporter.fail(context["exception"])
        loop.default_exception_handler(context)

    async def run() -> None:
        loop = asyncio.get_running_loop()
        loop.set_exception_handler(on_loop_error)
        open_files.watch()
        service = asyncio.create_task(main(reporter))

        def stop() -> None:
            service.cancel()
            loop.call_later(_STOP_TIMEOUT_S, _exit, 0)  # a library may swallow the cancellation

        def terminate() -> None:
            if not reporter.terminate():
                stop()

        loop.add_signal_handler(signal.SIGINT, stop)
        loop.add_signal_handler(signal.SIGTERM, terminate)
        try:
            await service
        except asyncio.CancelledError:
            pass
        except Exception as error:
            reporter.fail(error)
        _exit(0)

    uvloop.run(run())
    raise AssertionError("run() ends the process")


def _is_writable(fd: int) -> bool:
    poll = select.poll()
    poll.register(fd, select.POLLOUT)
    return bool(poll.poll(0))


def _exit(status: int) -> NoReturn:
    """Skips the interpreter's shutdown, which would wait for a step and for NIXL's threads."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
