"""How a service's process starts, reports its state and ends."""

import asyncio
import gc
import json
import logging
import os
import select
import signal
import sys
import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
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

_SAVE_TIMEOUT_S = 2.0
_STOP_TIMEOUT_S = 1.0
_HEARTBEAT_S = 2.0
_LOG_EVERY_PERCENT = 25

# gRPC's standard health check answers for two services beside the default one.
# A liveness probe asks for the first, which serves for as long as the process answers.
ALIVE = "alive"
# A rollout waits for the second. Routers refuse a worker with new weights until enough of its
# kind are up, so a rollout that waited for their consent would never get past the first one.
LOADED = "loaded"

logger = logging.getLogger(__name__)


class Reporter(logging.Handler):
    """Tells the supervisor, if there is one, how the service is doing, and ends the process.

    Each event is one line of JSON on a pipe. It is a logging handler so that the supervisor hears
    of the service's warnings too.
    """

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        # The variable is removed, or this process's children would take the pipe for their own.
        report_fd = os.environ.pop(REPORT_FD_VARIABLE, None)
        self._supervisor_fd = None if report_fd is None else int(report_fd)
        self._percent_done: Counter[str] = Counter()  # by the kind of event
        self._terminated: asyncio.Event | None = None
        self.on_failure: Callable[[str], None] = lambda cause: None  # runs just before the exit
        # A service that is stopped without a drain gets a moment for this.
        self.save_before_stop: Callable[[], Awaitable[object]] | None = None

    def loading_progress(self, fraction: float) -> None:
        """Reports what fraction of the weights has been loaded."""
        self._report_progress("loaded", "Loading weights", fraction)

    def tuning_progress(self, fraction: float) -> None:
        """Reports what fraction of a GPU's kernels has been tuned."""
        self._report_progress("tuned", "Tuning kernels", fraction)

    def _report_progress(self, kind: str, activity: str, fraction: float) -> None:
        percent = int(fraction * 100)
        percent_before = self._percent_done[kind]
        if percent <= percent_before:
            return
        self._percent_done[kind] = percent
        self._send(kind, str(percent))
        if percent // _LOG_EVERY_PERCENT > percent_before // _LOG_EVERY_PERCENT:
            logger.info("%s: %d%%", activity, percent)

    def ready(self, address: str) -> None:
        """Reports that the service takes requests, and starts its heartbeat."""
        # Without this, each full collection would walk all that was imported, and stall streams.
        gc.freeze()
        logger.info("Ready at %s", address)
        self._send("ready", address)
        if self._supervisor_fd is not None:
            self._send_heartbeat()

    def terminated(self) -> Coroutine[Any, Any, object]:
        """Returns a coroutine that waits for SIGTERM.

        From this call on, the first SIGTERM no longer stops the service, which must drain and end
        by itself.
        """
        self._terminated = asyncio.Event()
        return self._terminated.wait()

    def terminate(self) -> bool:
        """Asks the service to drain. Returns False if it cannot, or has been asked before."""
        if self._terminated is None or self._terminated.is_set():
            return False
        self._terminated.set()
        return True

    def emit(self, record: logging.LogRecord) -> None:
        self._send("warning", record.getMessage())

    def finish(self) -> NoReturn:
        """Ends the process with status 0."""
        _exit(0)

    def fail(self, error: BaseException | None) -> NoReturn:
        """Reports the error, and ends the process with status 1. Any thread may call it."""
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, StartError):  # Its message is meant for the user, and needs no trace.
            cause = str(error)
            logs.fatal_log(cause)
        else:
            cause = root_cause(error)
            logs.fatal_log(cause, trace=error)
        self._send("failed", cause)
        self.on_failure(cause)
        if self._supervisor_fd is None:
            write_termination_log(f"kvrelay: {cause}")
        _exit(1)

    def _send_heartbeat(self) -> None:
        self._send("alive", "")
        asyncio.get_running_loop().call_later(_HEARTBEAT_S, self._send_heartbeat)

    def _send(self, kind: str, text: str) -> None:
        # A supervisor that is suspended lets the pipe fill up, which must not block the service.
        if self._supervisor_fd is not None and _is_writable(self._supervisor_fd):
            line = json.dumps({"kind": kind, "text": text}) + "\n"
            os.write(self._supervisor_fd, line.encode())


def run_service(main: Callable[[Reporter], Coroutine[Any, Any, None]]) -> NoReturn:
    """Runs a service until it returns, fails, or gets SIGINT or SIGTERM.

    An error in any thread or callback ends the process, because a service that has lost one of its
    tasks would look healthy and serve nothing.
    """
    reporter = Reporter()
    logging.getLogger("kvrelay").addHandler(reporter)
    threading.excepthook = lambda failure: reporter.fail(failure.exc_value)

    def on_loop_error(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        callback_raised = "handle" in context and "exception" in context
        if callback_raised:
            reporter.fail(context["exception"])
        loop.default_exception_handler(context)

    async def run() -> None:
        asyncio.get_running_loop().set_exception_handler(on_loop_error)
        open_files.watch()
        service = asyncio.create_task(main(reporter))
        _stop_on_signals(service, reporter)
        try:
            await service
        except asyncio.CancelledError:
            pass
        except Exception as error:
            reporter.fail(error)
        _exit(0)

    uvloop.run(run())
    raise AssertionError("run() ends the process")


def _stop_on_signals(service: asyncio.Task[None], reporter: Reporter) -> None:
    """Makes the first SIGTERM drain the service, and SIGINT or a second SIGTERM cancel it."""
    loop = asyncio.get_running_loop()
    saving: asyncio.Task[None] | None = None

    def cancel() -> None:
        service.cancel()
        loop.call_later(_STOP_TIMEOUT_S, _exit, 0)  # A library may swallow the cancellation.

    async def save_and_cancel(save: Callable[[], Awaitable[object]]) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(save(), _SAVE_TIMEOUT_S)
        cancel()

    def stop() -> None:
        nonlocal saving
        if reporter.save_before_stop and not saving:
            saving = loop.create_task(save_and_cancel(reporter.save_before_stop))
        else:
            cancel()

    def drain_or_stop() -> None:
        will_drain = reporter.terminate()
        if not will_drain:
            stop()

    loop.add_signal_handler(signal.SIGINT, stop)
    loop.add_signal_handler(signal.SIGTERM, drain_or_stop)


def _is_writable(fd: int) -> bool:
    poll = select.poll()
    poll.register(fd, select.POLLOUT)
    return bool(poll.poll(0))


def _exit(status: int) -> NoReturn:
    """Exits without the interpreter's shutdown, which would wait for a step and NIXL's threads."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
