"""Stands in for a worker before the supervisor, while its ranks run in Ray actors.

They end when this process does, and it ends when any of them does.
"""

import json
import os
import signal
import sys
import threading
import time
from typing import Any, NoReturn

from kvrelay.launch.ranks import rank_environment
from kvrelay.launch.ray.actor import RankActor
from kvrelay.launch.ray.cluster import connect
from kvrelay.preflight.environment.fatal_log import REPORT_FD_VARIABLE

_PASSED_ON = ("KVRELAY_", "HF_", "UCX_", "NCCL_", "NIXL_", "OTEL_")
_RANK_ZERO_S = 3.0  # it knows the root cause, if it lives


class WorkerProxy:
    def __init__(self, job: str, arguments: list[str]) -> None:
        address, name, unit, bundles = json.loads(job)
        self._report_fd, self._explained = int(os.environ.pop(REPORT_FD_VARIABLE)), False
        self._ray = ray = connect(address, name)
        strategy = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy
        group, actor = ray.util.get_placement_group(name), ray.remote(RankActor)
        self._hosts = [
            actor.options(
                num_cpus=int(unit == "CPU"),
                num_gpus=int(unit == "GPU"),
                max_concurrency=2,
                scheduling_strategy=strategy(group, bundle),
            ).remote()
            for bundle, *_ in bundles
        ]
        master = ray.get(self._hosts[0].meeting_place.remote())
        shared = {key: value for key, value in os.environ.items() if key.startswith(_PASSED_ON)}
        for rank, (host, (_, *place)) in enumerate(zip(self._hosts, bundles, strict=True)):
            environment = shared | rank_environment(rank, len(bundles), 0, *master)
            news = host.run.remote(arguments, environment, *place)
            threading.Thread(target=self._relay, args=(rank, news), daemon=True).start()

    def pass_on(self, number: int, _: object) -> None:
        self._hosts[0].signal.remote(number)

    def _relay(self, rank: int, news: Any) -> NoReturn:
        ending = ""
        try:
            for kind, data in map(self._ray.get, news):
                if kind == "log":
                    os.write(sys.stderr.fileno(), data)
                elif kind == "end":
                    ending = data.decode()
                elif rank == 0:
                    self._explained |= b'"kind": "failed"' in data
                    os.write(self._report_fd, data)
        except self._ray.exceptions.RayError as error:
            ending = f"was lost with its Ray actor or node: {str(error).splitlines()[0]}"
        if rank:
            # A signal is news to rank 0, which sees only a closed socket.
            time.sleep(0 if "was killed" in ending else _RANK_ZERO_S)
        if ending and not self._explained:
            event = {"kind": "failed", "text": f"rank {rank} {ending}"}
            os.write(self._report_fd, json.dumps(event).encode() + b"\n")
        os._exit(bool(ending))


if __name__ == "__main__":
    proxy = WorkerProxy(sys.argv[1], sys.argv[2:])
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, proxy.pass_on)
    threading.Event().wait()
