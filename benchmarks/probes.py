"""Makes the workers of `kvrelay serve` record when the events of a handoff happen.

Python imports a module named `sitecustomize` as it starts. One that is put on the server's path
wraps a few methods in each worker, so the product needs no hooks. All processes of a host share the
monotonic clock, so their times can be compared.
"""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any


class Probes:
    """The events that a server records if it is started with `env`."""

    def __init__(self, folder: Path) -> None:
        self._log = folder / "events"
        hook = f"from benchmarks.probes import install\ninstall({str(self._log)!r})\n"
        (folder / "sitecustomize.py").write_text(hook)
        repository = Path(__file__).parents[1]
        paths = [str(folder), str(repository), os.environ.get("PYTHONPATH")]
        self.env = {"PYTHONPATH": os.pathsep.join(filter(None, paths))}

    def clear(self) -> None:
        self._log.write_text("")

    def latest_times_s(self) -> dict[str, float]:
        """Returns when each kind of event last happened."""
        entries = [line.split() for line in self._log.read_text().splitlines()]
        return {event: float(time_s) for event, time_s in entries}


@contextmanager
def probed() -> Iterator[Probes]:
    with TemporaryDirectory() as folder:
        yield Probes(Path(folder))


def install(log: str) -> None:
    """Wraps the methods of this process's role. It runs as each of a server's processes starts."""
    log_fd = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)

    def record_after(owner: type, method: str, name_event: Callable[..., str]) -> None:
        original = getattr(owner, method)

        def recording(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            os.write(log_fd, f"{name_event(*args)} {time.monotonic()}\n".encode())
            return result

        setattr(owner, method, recording)

    if "prefill" in sys.orig_argv:
        from kvrelay.kernels.cpu.native import NativeBackend
        from kvrelay.kvtransfer.sender import Sender

        record_after(NativeBackend, "forward", lambda *_: "computed")
        record_after(Sender, "write_ended", lambda *_: "written")
    elif "decode" in sys.orig_argv:
        from kvrelay.kvtransfer.receiver import Receiver

        # The event is named for the sender's message, such as Reserve or Commit.
        record_after(Receiver, "receive", lambda _self, _writer, message: type(message).__name__)
