"""The Ray actor that runs one rank on its node."""

import json
import os
import selectors
import socket
import subprocess
from collections.abc import Iterator, Mapping

from kvrelay.launch.host import physical_cores, share_cores
from kvrelay.launch.ray.cluster import Bundle
from kvrelay.launch.spawn import KVRELAY, RESOLVED_CONFIG_FLAG, spawn
from kvrelay.preflight.environment.fatal_log import REPORT_FD_VARIABLE
from kvrelay.preflight.environment.process_exit import OomWatch, ProcessExit

_READ_BYTES = 1 << 16
_TAIL_BYTES = 1 << 16


class RankActor:
    """Runs a rank as a child process, so that it can still say why if the rank crashes."""

    def free_address(self) -> tuple[str, int]:
        """Returns this node's address, and a free port on it."""
        host = _node_address()
        with socket.create_server((host, 0)) as placeholder:
            return host, placeholder.getsockname()[1]

    def run(
        self, role: str, config_json: str, environment: Mapping[str, str], bundle: Bundle
    ) -> Iterator[tuple[str, bytes]]:
        """Runs the rank, and yields what it writes: each piece as a "report" or as "log".

        The last item is an "end". It says how the rank failed, and is empty if it did not.
        """
        # The host is the one option that `serve` cannot resolve, since it depends on the node.
        config_json = json.dumps(json.loads(config_json) | {"host": _node_address()})
        oom_watch = OomWatch()
        report_fd, child_report_fd = os.pipe()
        self._process = spawn(
            [*KVRELAY, role, RESOLVED_CONFIG_FLAG, config_json],
            {**environment, REPORT_FD_VARIABLE: str(child_report_fd)},
            share_cores(physical_cores(), bundle.bundles_on_node)[bundle.index_on_node],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[child_report_fd],
        )
        os.close(child_report_fd)

        assert self._process.stdout
        log_tail = b""
        for kind, data in _read_pipes({"report": report_fd, "log": self._process.stdout.fileno()}):
            if kind == "log":
                log_tail = (log_tail + data)[-_TAIL_BYTES:]
            yield kind, data

        ending = ProcessExit(self._process.wait(), log_tail.decode(errors="replace"))
        lines = []
        if ending.status:
            lines.append(f"(pid {self._process.pid} on {socket.gethostname()}) {ending.ending}.")
            lines += ending.details(oom_watch)
        yield "end", "\n".join(lines).encode()

    def send_signal(self, signum: int) -> None:
        self._process.send_signal(signum)


def _node_address() -> str:
    import ray

    return str(ray.util.get_node_ip_address())


def _read_pipes(fds: Mapping[str, int]) -> Iterator[tuple[str, bytes]]:
    """Yields data with the name of its pipe, until all the pipes are closed."""
    with selectors.DefaultSelector() as pipes:
        for name, fd in fds.items():
            pipes.register(fd, selectors.EVENT_READ, name)
        while pipes.get_map():
            for pipe, _ in pipes.select():
                if data := os.read(pipe.fd, _READ_BYTES):
                    yield pipe.data, data
                else:
                    pipes.unregister(pipe.fd)
