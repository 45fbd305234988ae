"""The local process that the supervisor takes for a worker, whose ranks run in Ray actors.

Run as: python -m kvrelay.launch.ray.proxy RESERVATION ROLE --resolved-config JSON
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
from kvrelay.launch.ray.cluster import Bundle, WorkerReservation, connect
from kvrelay.preflight.environment.fatal_log import REPORT_FD_VARIABLE

# The worker's secrets are among these variables.
_FORWARDED_PREFIXES = ("KVRELAY_", "HF_", "UCX_", "NCCL_", "NIXL_", "OTEL_")
_RANK_ZERO_WAIT_S = 3.0


class WorkerProxy:
    """Relays the ranks' logs, and rank 0's reports.

    The ranks end when this process does, and this process ends when any of them does.
    """

    def __init__(self, reservation: WorkerReservation) -> None:
        self._report_fd = int(os.environ.pop(REPORT_FD_VARIABLE))
        self._has_reported_failure = False
        self._reservation = reservation
        self._ray = connect(reservation.ray_address, reservation.name)
        self._actors = [self._create_actor(bundle) for bundle in reservation.bundles]

    def start_ranks(self, role: str, config_json: str) -> None:
        master_host, master_port = self._ray.get(self._actors[0].free_address.remote())
        forwarded = {
            name: value
            for name, value in os.environ.items()
            if name.startswith(_FORWARDED_PREFIXES)
        }
        for rank, bundle in enumerate(self._reservation.bundles):
            environment = forwarded | rank_environment(
                rank=rank,
                world_size=len(self._actors),
                local_rank=0,  # Ray shows each actor only its own GPU.
                master_host=master_host,
                master_port=master_port,
            )
            output = self._actors[rank].run.remote(role, config_json, environment, bundle)
            threading.Thread(target=self._relay, args=(rank, output), daemon=True).start()

    def forward_signal(self, signum: int, frame: object) -> None:
        self._actors[0].send_signal.remote(signum)

    def _create_actor(self, bundle: Bundle) -> Any:
        group = self._ray.util.get_placement_group(self._reservation.name)
        strategies = self._ray.util.scheduling_strategies
        on_gpu = self._reservation.resource == "GPU"
        actor_class = self._ray.remote(RankActor).options(
            num_cpus=0 if on_gpu else 1,
            num_gpus=1 if on_gpu else 0,
            max_concurrency=2,  # A signal must get through while `run` is running.
            scheduling_strategy=strategies.PlacementGroupSchedulingStrategy(group, bundle.index),
        )
        return actor_class.remote()

    def _relay(self, rank: int, output: Any) -> NoReturn:
        """Passes on one rank's output until the rank ends, and then ends this process."""
        failure = ""
        try:
            for kind, data in map(self._ray.get, output):
                if kind == "log":
                    os.write(sys.stderr.fileno(), data)
                elif kind == "end":
                    failure = data.decode()
                elif rank == 0:
                    if b'"kind": "failed"' in data:
                        self._has_reported_failure = True
                    os.write(self._report_fd, data)
        except self._ray.exceptions.RayError as error:
            failure = f"was lost with its Ray actor or node: {str(error).splitlines()[0]}"

        # Rank 0 knows the root cause best, so it gets time to report. But of a rank that a signal
        # has killed, it would see only a closed socket.
        if rank != 0 and "was killed" not in failure:
            time.sleep(_RANK_ZERO_WAIT_S)
        if failure and not self._has_reported_failure:
            event = {"kind": "failed", "text": f"rank {rank} {failure}"}
            os.write(self._report_fd, json.dumps(event).encode() + b"\n")
        os._exit(1 if failure else 0)


def main() -> None:
    reservation_json, role, _flag, config_json = sys.argv[1:]
    proxy = WorkerProxy(WorkerReservation.model_validate_json(reservation_json))
    proxy.start_ranks(role, config_json)
    for signum in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signum, proxy.forward_signal)
    threading.Event().wait()


if __name__ == "__main__":
    main()
