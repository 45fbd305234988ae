"""Lets rank 0 call a method on every rank, and ends the whole worker when one rank ends."""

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
from typing import Any, NamedTuple, NoReturn, TypeVar

from kvrelay.errors import StartError
from kvrelay.kernels.backend import Ranks
from kvrelay.models.shard import UNSHARDED, Shard
from kvrelay.services.runtime.lifecycle import Reporter

Value = TypeVar("Value")

# The process that started a rank can say more about its exit than a closed socket can, so it is
# given this long to report first.
_EXIT_REPORT_WAIT_S = 0.5

logger = logging.getLogger(__name__)


class RankLink(NamedTuple):
    """A connection to another rank of this worker."""

    name: str  # of that rank, for error messages
    connection: Connection


class Executor:
    """Remote calls from rank 0 to the other ranks, like vLLM's `collective_rpc`.

    Every rank adds its own parts, such as its model runner, under the same names. Rank 0 then
    calls their methods by name. It has a link to each other rank, and each of those has one link,
    to rank 0. A worker of one rank has no links, and its calls are plain calls.

    A message on a link is a pickled pair of a kind and its content:

    - "call" (call id, part, method, arguments) goes from rank 0 to the others.
    - "result" (call id, value) comes back when the call has ended.
    - "gather" carries one rank's value to rank 0, and then all the values back.
    - "failed" tells rank 0 why a rank is about to exit.
    """

    def __init__(
        self,
        reporter: Reporter,
        shard: Shard = UNSHARDED,
        links: Sequence[RankLink] = (),
        gpu: int = 0,
    ) -> None:
        self.shard = shard
        self.gpu = gpu
        self.collectives: Ranks | None = None  # The rendezvous sets these up.
        self._is_leader = shard.rank == 0
        self._reporter = reporter
        self._connections = [link.connection for link in links]
        self._parts: dict[str, object] = {}
        self._call_ids = itertools.count()
        self._pending_results: dict[tuple[Connection, int], Future[Any]] = {}
        self._gathered = {connection: queue.SimpleQueue[Any]() for connection in self._connections}
        self._outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._send_lock = threading.Lock()
        for link in links:
            threading.Thread(target=self._receive_forever, args=(link,), daemon=True).start()
        if links:
            # Sending has a thread of its own, because a rank that is stopped would block it.
            threading.Thread(target=self._send_forever, daemon=True).start()
        if not self._is_leader:
            reporter.on_failure = self._report_failure

    def gather(self, value: Value) -> list[Value]:
        """Returns every rank's value, on every rank. It blocks, so it is only for start-up."""
        if self._is_leader:
            others = [self._gathered[connection].get() for connection in self._connections]
            values = [value, *others]
            self._post("gather", values)
            return values
        self._post("gather", value)
        (leader,) = self._connections
        return list(self._gathered[leader].get())

    def add(self, name: str, part: object) -> None:
        """Makes a part callable by name, and waits until every rank has added its own."""
        self._parts[name] = part
        self.gather(None)

    def call(self, part: str, method: str, *args: object) -> list[Future[Any]]:
        """Calls a method on every rank, and returns a future for each, in rank order.

        Calls begin in the same order on every rank. A method that takes time must return a future,
        or it would hold up the calls behind it.
        """
        remote_results = self.call_others(part, method, *args)
        return [self._call_here(part, method, args), *remote_results]

    def call_others(self, part: str, method: str, *args: object) -> list[Future[Any]]:
        """Calls a method on every rank but this one."""
        call_id = next(self._call_ids)
        results = []
        for connection in self._connections:
            result = Future[Any]()
            self._pending_results[connection, call_id] = result
            results.append(result)
        self._post("call", (call_id, part, method, args))
        return results

    def _call_here(self, part: str, method: str, args: Sequence[object]) -> Future[Any]:
        result = getattr(self._parts[part], method)(*args)
        if isinstance(result, Future):
            return result
        done = Future[Any]()
        done.set_result(result)
        return done

    def _serve_call(self, call_id: int, part: str, method: str, args: Sequence[object]) -> None:
        def send_result(done: Future[Any]) -> None:
            if error := done.exception():
                self._reporter.fail(error)
            self._post("result", (call_id, done.result()))

        self._call_here(part, method, args).add_done_callback(send_result)

    def _receive_forever(self, link: RankLink) -> None:
        connection = link.connection
        with suppress(EOFError, OSError):
            while True:
                message = _RecordUnpickler(io.BytesIO(connection.recv_bytes())).load()
                match message:
                    case "gather", value:
                        self._gathered[connection].put(value)
                    case "call", call:
                        self._serve_call(*call)
                    case "result", (call_id, value):
                        self._pending_results.pop((connection, call_id)).set_result(value)
                    case "failed", cause:
                        self._reporter.fail(StartError(f"{link.name}: {cause}"))
        self._exit_after_losing(link)

    def _exit_after_losing(self, link: RankLink) -> NoReturn:
        """Ends this process, because a worker cannot compute without any one of its ranks."""
        if not self._is_leader:
            logger.info("Rank 0 has ended, so rank %d does too.", self.shard.rank)
            self._reporter.finish()
        time.sleep(_EXIT_REPORT_WAIT_S)
        self._reporter.fail(
            StartError(f"{link.name} is gone, without a word. Its host's log may say why.")
        )

    def _report_failure(self, cause: str) -> None:
        # This bypasses the outbox, because the process exits as soon as it returns.
        self._send(pickle.dumps(("failed", cause)))

    def _post(self, kind: str, content: object) -> None:
        """Queues a message for every link."""
        if self._connections:
            self._outbox.put(pickle.dumps((kind, content)))

    def _send_forever(self) -> None:
        while True:
            self._send(self._outbox.get())

    def _send(self, message: bytes) -> None:
        with self._send_lock:
            for connection in self._connections:
                with suppress(OSError):  # The receiving thread reports a broken link.
                    connection.send_bytes(message)


def all_of(futures: Sequence[Future[Any]], combine: Callable[[list[Any]], Value]) -> Future[Value]:
    """Returns a future of `combine` over the results, which is done only when all futures are."""
    combined = Future[Value]()
    combined.set_running_or_notify_cancel()  # From here on, it cannot be cancelled.
    # The callbacks run on several threads, and `next` on this counter is atomic.
    done_count = itertools.count(1)

    def on_done(_: Future[Any]) -> None:
        if next(done_count) == len(futures):
            try:
                combined.set_result(combine([future.result() for future in futures]))
            except Exception as error:
                combined.set_exception(error)

    for future in futures:
        future.add_done_callback(on_done)
    return combined


class _RecordUnpickler(pickle.Unpickler):
    """Builds only kvrelay's dataclasses and named tuples, so a message can name no other code."""

    def find_class(self, module: str, name: str) -> Any:
        # A dotted name could reach anything that one of our modules has imported.
        if module.startswith("kvrelay.") and name.isidentifier():
            found = super().find_class(module, name)
            is_record = hasattr(found, "__dataclass_fields__") or hasattr(found, "_fields")
            if isinstance(found, type) and is_record:
                return found
        raise pickle.UnpicklingError(f"a rank sent a {module}.{name}")
