"""Runs a load under random faults, and fails on a wrong token, a failed request or a leak."""

import argparse
import json
import random
import re
import shutil
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, redirect_stdout, suppress
from pathlib import Path

import psutil

from benchmarks.chaos.clients import FAILED, RIGHT, WRONG, Clients
from benchmarks.chaos.cluster import Cluster
from benchmarks.chaos.faults import DiskFaults, RedisFaults, RouterFaults, WorkerFaults
from benchmarks.chaos.questions import save_reasoning_model
from benchmarks.chaos.watch import TierWatch
from benchmarks.command import say
from kvrelay.services.runtime import open_files
from support import namespaces
from support.front import eventually

FAULTS = (WorkerFaults, RouterFaults, RedisFaults, DiskFaults)
CLIENTS = 6
MEMORY_SAMPLES = 5  # One more is taken after the first burst, before any fault.
BASELINE_SAMPLES = 3
MAX_MEMORY_GROWTH = 1.1
# The faults end a service with one of these statuses, so any other is its own failure.
UNEXPECTED_EXIT = re.compile(r"exit status (?!(0|1|-9|-15)\n)")


class Chaos:
    """One run of the clients and the faults against a cluster, and the checks after it."""

    def __init__(self, cluster: Cluster, seed: int) -> None:
        self.cluster = cluster
        self.rng = random.Random(seed)
        self.events: Counter[str] = Counter()
        self.ended = threading.Event()
        self.memory_samples: list[dict[str, float]] = []
        self.clients = Clients(cluster, self.rng, self.events, self.ended)
        self.watch = TierWatch(cluster, self.ended)

    def run(self, duration_s: float, burst_size: int) -> None:
        # The memory that a burst takes is not a leak, so it is taken first.
        self.clients.burst(burst_size)
        self.memory_samples.append(self.cluster.memory_mb())
        self.cluster.start_other_routers()
        faults = [kind(self.cluster, self._new_rng(), self.events, self.ended) for kind in FAULTS]
        with ThreadPoolExecutor(len(faults) + 2 + CLIENTS) as pool:
            jobs = [
                *(pool.submit(each.keep_breaking) for each in faults),
                pool.submit(self.watch.keep_watching),
                pool.submit(self.clients.keep_bursting, self._new_rng(), burst_size),
                *(pool.submit(self.clients.keep_sending, self._new_rng()) for _ in range(CLIENTS)),
            ]
            try:
                for _ in range(MEMORY_SAMPLES):
                    time.sleep(duration_s / MEMORY_SAMPLES)
                    with self.clients.burst_lock:
                        self.memory_samples.append(self.cluster.memory_mb())
                    say(f"{self.events[RIGHT]} replies, MB: {self.memory_samples[-1]}")
            finally:
                self.ended.set()
        for job in jobs:
            job.result()

    def _new_rng(self) -> random.Random:
        """Each thread has a generator of its own, so that its choices do not depend on timing."""
        return random.Random(self.rng.random())

    def find_problems(self, burst_size: int) -> list[str]:
        """Waits until every worker is back, and returns all that went wrong."""
        front = self.cluster.front
        problems = []

        salts = (str(self.rng.random()) for _ in range(5))
        if not any(map(self._all_return_and_hand_off, salts)):
            problems.append("some workers no longer hand off")

        # A burst that met faults leaves garbage until the next collection. So the last sample
        # follows a calm burst, as the first did. What has leaked is still there after it.
        self.clients.burst(burst_size)
        problems += [event for event in (WRONG, FAILED) if self.events[event]]

        try:
            front.settle()
        except AssertionError:
            problems.append(f"pages are still held: {front.workers()}")

        # What a burst leaves behind varies, so the highest early sample is the baseline. The last
        # is taken only now, because a router that is frozen still holds its requests.
        early_samples = self.memory_samples[:BASELINE_SAMPLES]
        last_sample = self.cluster.memory_mb()
        say(f"At the end, MB: {last_sample}")
        for name, last_mb in last_sample.items():
            if last_mb > max(sample[name] for sample in early_samples) * MAX_MEMORY_GROWTH:
                problems.append(f"the {name}'s memory grew")

        problems += self.watch.find_problems(self.cluster.counts())

        logs = self.cluster.logs()
        if "Traceback" in logs or UNEXPECTED_EXIT.search(logs):
            problems.append("a process failed by itself")
        return problems

    def _all_return_and_hand_off(self, cache_salt: str) -> bool:
        """A worker that was told to pause at its next write may do so only after the run's end."""
        workers = self.cluster.workers
        for worker in workers:
            with suppress(psutil.NoSuchProcess):
                worker.process().resume()
        eventually(lambda: len(self.cluster.front.ready(None)) == len(workers))
        return self.clients.every_worker_hands_off(cache_salt)

    def counts(self) -> dict[str, int]:
        return {
            **dict(sorted(self.events.items())),
            **dict(sorted(self.cluster.counts().items())),
            "most bytes in a disk cache": self.watch.most_disk_bytes,
            "fences": self.cluster.logs().count("Fenced "),
            "releases served": len(self.clients.releases_seen),
        }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chaos", description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=random.randrange(10_000))
    parser.add_argument("--burst-size", type=int, default=1500, help="requests in each burst")
    args = parser.parse_args()
    open_files.raise_limit()  # A burst has a socket for each request.
    is_isolated = namespaces.isolate()
    if not is_isolated:
        print("No network namespace can be made here, so no link will be cut.")
    folder = Path(tempfile.mkdtemp(prefix="kvrelay-chaos-"))
    print(f"Seed {args.seed}. The services' logs go to {folder}/log at the end.", flush=True)
    model = save_reasoning_model(folder / "model")
    with (
        (folder / "log").open("w") as log,
        redirect_stdout(log),  # Each service's output is printed when it is stopped.
        namespaces.FarSide() if is_isolated else nullcontext() as far_side,
        Cluster(model, folder / "kv", far_side) as cluster,
    ):
        cluster.start_with_one_router()
        chaos = Chaos(cluster, args.seed)
        chaos.run(duration_s=60 * args.minutes, burst_size=args.burst_size)
        problems = chaos.find_problems(args.burst_size)
        say(json.dumps({**chaos.counts(), "problems": problems}, indent=2))
    shutil.rmtree(cluster.disk_folder, ignore_errors=True)
    if problems:
        sys.exit(f"Failed: {'; '.join(problems)}")


if __name__ == "__main__":
    main()
