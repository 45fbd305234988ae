"""The actor that runs one rank on its node."""

import os
import selectors
import socket
import subprocess
from collections.abc import Iterator, Mapping, Sequence

from kvrelay.launch.host import physical_cores, share_cores
from kvrelay.launch.spawn import KVRELAY, spawn
from kvrelay.preflight.environment.fatal_log import REPORT_FD_VARIABLE
from kvrelay.preflight.environment.process_exit import Death, OomWatch


class RankActor:
    def meeting_place(self) -> tuple[str, int]:
        """This node's address, and a free port on it."""
        import ray

        address = ray.util.get_node_ip_address()
        with socket.create_server((address, 0)) as probe:
            return address, probe.getsockname()[1]

    def run(
        self, arguments: Sequence[str], environment: Mapping[str, str], place: int, places: int
    ) -> Iterator[tuple[str, bytes]]:
        """Yields the rank's "report" and "log" as they come, and last how it came to its "end"."""
        (reading, writing), oom = os.pipe(), OomWatch()
        self._process = process = spawn(
            [*KVRELAY, *arguments, f"--host={self.meeting_place()[0]}"],
            {**environment, REPORT_FD_VARIABLE: str(writing)},
            share_cores(physical_cores(), places)[place],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[writing],
        )
        os.close(writing)
        assert process.stdout
        pipes, last_output = selectors.DefaultSelector(), b""
        pipes.register(reading, selectors.EVENT_READ, "report")
        pipes.register(process.stdout, selectors.EVENT_READ, "log")
        while pipes.get_map():
            for key, _ in pipes.select():
                if not (data := os.read(key.fd, 1 << 16)):
                    pipes.unregister(key.fd)
                elif key.data == "log":
                    last_output = (last_output + data)[-(1 << 16) :]
                yield key.data, data
        death = Death(process.wait(), last_output.decode(errors="replace"))
        lines = [
            f"(pid {process.pid} on {socket.gethostname()}) {death.ending}.",
            *death.details(oom),
        ]
        yield "end", "\n".join(lines).encode() if death.status else b""

    def signal(self, number: int) -> None:
        self._process.send_signal(number)
