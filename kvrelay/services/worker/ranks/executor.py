"""How rank 0 has every rank call the same method, and hears of a rank's end."""

import io
import itertools
import logging
import pickle
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from kvrelay.errors import StartError
from kvrelay.kernels.backend import Ranks
from kvrelay.models.shard import UNSHARDED, Shard
from kvrelay.services.runtime.lifecycle import Reporter

Value = TypeVar("Value")
_CAUSE_WAIT_S = 0.5  # the process that started a rank knows more of its end than a closed socket

logger = logging.getLogger(__name__)


class Executor:
    """Rank 0 has a link to each other rank, and they have one to it. A lone rank has none."""

    def __init__(
        self,
        reporter: Reporter,
        shard: Shard = UNSHARDED,
        links: Sequence[tuple[str, Connection]] = (),
        gpu: int = 0,
    ) -> None:
        self.shard, self.gpu = shard, gpu
        self.ranks: Ranks | None = None
        self._reporter = reporter
        self._links = [link for _, link in links]
        self._parts: dict[str, object] = {}
        self._calls = itertools.count()
        self._answers: dict[tuple[Connection, int], Future[Any]] = {}
        self._offers: dict[Connection, queue.SimpleQueue[Any]] = {}
        self._outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._sending = threading.Lock()
        for name, link in links:
            self._offers[link] = queue.SimpleQueue()
            threading.Thread(target=self._read, args=(name, link), daemon=True).start()
        if links:
            threading.Thread(target=self._write, daemon=True).start()  # a stopped rank blocks it
        if shard.rank:
            reporter.on_failure = lambda cause: self._send(pickle.dumps(("failed", cause)))

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, on every rank. It blocks, and so is for the start only."""
        if self.shard.rank:
            self._post("offer", value)
            return list(self._offers[self._links[0]].get())
        values = [value, *(self._offers[link].get() for link in self._links)]
        self._post("offer", values)
        return values

    def add(self, name: str, part: object) -> None:
        """Returns once every rank has done so."""
        self._parts[name] = part
        self.gather(None)

    def call(self, part: str, method: str, *args: object) -> list[Future[Any]]:
        """A future for each rank. Calls begin in order. A method that takes time gives a future."""
        answers = self.call_others(part, method, *args)
        return [self._carry_out(part, method, args), *answers]

    def call_others(self, part: str, method: str, *args: object) -> list[Future[Any]]:
        number, answers = next(self._calls), [Future[Any]() for _ in self._links]
        self._answers |= {(link, number): f for link, f in zip(self._links, answers, strict=True)}
        self._post("call", (number, part, method, args))
        return answers

    def _carry_out(self, part: str, method: str, args: Sequence[object]) -> Future[Any]:
        result = getattr(self._parts[part], method)(*args)
        if isinstance(result, Future):
            return result
        done = Future[Any]()
        done.set_result(result)
        return done

    def _answer(self, number: int, part: str, method: str, args: Sequence[object]) -> None:
        def reply(done: Future[Any]) -> None:
            if error := done.exception():
                self._reporter.fail(error)
            self._post("answer", (number, done.result()))

        self._carry_out(part, method, args).add_done_callback(reply)

    def _read(self, name: str, link: Connection) -> None:
        with suppress(EOFError, OSError):
            while True:
                match _PlainData(io.BytesIO(link.recv_bytes())).load():
                    case "offer", value:
                        self._offers[link].put(value)
                    case "call", call:
                        self._answer(*call)
                    case "answer", (number, result):
                        self._answers.pop((link, number)).set_result(result)
                    case "failed", cause:
                        self._reporter.fail(StartError(f"{name}: {cause}"))
        if self.shard.rank:
            logger.info("Rank 0 has ended, so rank %d does too.", self.shard.rank)
            self._reporter.finish()
        time.sleep(_CAUSE_WAIT_S)
        self._reporter.fail(
            StartError(f"{name} is gone, without a word. Its host's log may say why.")
        )

    def _post(self, kind: str, content: object) -> None:
        if self._links:
            self._outbox.put(pickle.dumps((kind, content)))

    def _write(self) -> None:
        while True:
            self._send(self._outbox.get())

    def _send(self, message: bytes) -> None:
        with self._sending:
            for link in self._links:
                with suppress(OSError):  # its reader reports that
                    link.send_bytes(message)


def all_of(futures: Sequence[Future[Any]], combine: Callable[[list[Any]], Value]) -> Future[Value]:
    combined, left = Future[Value](), itertools.count(len(futures) - 1, -1)
    combined.set_running_or_notify_cancel()

    def one_ended(_: Future[Any]) -> None:
        if next(left) == 0:
            try:
                combined.set_result(combine([future.result() for future in futures]))
            except Exception as error:
                combined.set_exception(error)

    for future in futures:
        future.add_done_callback(one_ended)
    return combined


class _PlainData(pickle.Unpickler):
    """Builds records of the engine and of the handoff, and calls nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("kvrelay.") and name.isidentifier():
            kind = super().find_class(module, name)
            is_record = hasattr(kind, "__dataclass_fields__") or hasattr(kind, "_fields")
            if isinstance(kind, type) and is_record:
                return kind
        raise pickle.UnpicklingError(f"a rank sent a {module}.{name}")
