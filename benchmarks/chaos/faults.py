"""What is done to the workers, the routers, Redis and the disk. Each has a thread of its own."""

import os
import random
import signal
import threading
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import ClassVar

import psutil

from benchmarks.chaos.cluster import (
    LONG_DRAIN_S,
    POOL_SIZES,
    ROLES,
    SHORT_DRAIN_S,
    Cluster,
    Service,
)
from kvrelay.tiers.disk.page_file import PAGE_SUFFIX
from support import saboteur
from support.front import eventually
from support.processes import is_gone

LINK_TIMEOUT_S = 45  # UCX gives up on a link that has been cut for this long.
ROUTER_IS_LEFT_S = 12  # A gateway gives up on a router that has been silent for 10 s.
DAMAGED_SHARE = 0.02  # A prompt has tens of pages, so this spares about half of the prompts.


class Faults(ABC):
    """Breaks one kind of service at random. Each fault is counted under its method's name."""

    pause_range_s: ClassVar[tuple[float, float]]  # between two faults

    def __init__(
        self, cluster: Cluster, rng: random.Random, events: Counter[str], ended: threading.Event
    ) -> None:
        self.cluster = cluster
        self.rng = rng
        self.events = events
        self.ended = ended

    @abstractmethod
    def choices(self) -> list[Callable[[], None]]:
        """Returns the faults. One that is listed twice is twice as likely."""

    def keep_breaking(self) -> None:
        while not self.ended.wait(self.rng.uniform(*self.pause_range_s)):
            fault = self.rng.choice(self.choices())
            with suppress(psutil.NoSuchProcess):  # The victim was being restarted.
                fault()
                self.events[f"fault: {fault.__name__}"] += 1


class WorkerFaults(Faults):
    pause_range_s = (0.5, 3)

    def choices(self) -> list[Callable[[], None]]:
        twice = [self.kill, self.roll, self.drain_decode]
        once = [self.stop, self.hang, self.terminate, self.stop_mid_push, self.stall_holder]
        if self.cluster.far_side:
            once.append(self.cut_link)
        return 2 * twice + once

    def kill(self) -> None:
        self._victim(may_end=True).kill()

    def terminate(self) -> None:
        self._victim(may_end=True).terminate()

    def drain_decode(self) -> None:
        """Drains the decode worker with the most streams, which it then gives away."""
        mortal = self.cluster.by_role["decode"][1:]
        running = self.cluster.running_by_pid()
        processes = [worker.process() for worker in mortal]
        max(processes, key=lambda process: running.get(process.pid, 0)).terminate()

    def hang(self) -> None:
        self._victim(may_end=True).send_signal(saboteur.HANG)

    def stop(self) -> None:
        victim = self._victim(may_end=False)
        victim.suspend()
        time.sleep(self.rng.uniform(0.5, 7))
        victim.resume()

    def stop_mid_push(self) -> None:
        """Pauses a prefill worker just as it is about to write KV."""
        victim = self.rng.choice(self.cluster.by_role["prefill"]).process()
        victim.send_signal(saboteur.STOP_MID_PUSH)
        while victim.status() != psutil.STATUS_STOPPED:
            if self.ended.wait(0.1):
                return
        time.sleep(self.rng.uniform(3, 7))
        victim.resume()

    def stall_holder(self) -> None:
        """Holds back a worker's writes, so that the pages that others fetch from it come late."""
        victim = self._victim(may_end=False)
        victim.send_signal(saboteur.STALL)
        self.ended.wait(self.rng.uniform(1, 7))
        victim.send_signal(saboteur.STALL)

    def roll(self) -> None:
        """Replaces a worker by one with another template, served name and pool size."""
        role = self.rng.choice(["prefill", "decode", "decode"])
        worker = self.rng.choice(self.cluster.by_role[role][1:])
        old_process = worker.process()
        # The restarter is paused first, or it would start the old release again.
        worker.restarter.popen.send_signal(signal.SIGSTOP)
        with suppress(psutil.NoSuchProcess):
            old_process.terminate()
        with suppress(AssertionError):  # A hung worker ends only with its restarter.
            eventually(lambda: is_gone(old_process), timeout_s=5)
        worker.restarter.popen.kill()
        eventually(lambda: is_gone(old_process))

        worker.release = len(self.cluster.restarters)
        worker.pool_tokens = self.rng.choice(POOL_SIZES)
        worker.drain_s = self.rng.choice([SHORT_DRAIN_S, LONG_DRAIN_S, LONG_DRAIN_S])
        self.cluster.start_worker(worker)
        assert worker.restarter.address  # This waits until it is ready.

    def cut_link(self) -> None:
        far_side = self.cluster.far_side
        assert far_side
        far_side.cut()
        is_long = self.rng.random() < 0.2
        self.ended.wait(LINK_TIMEOUT_S if is_long else self.rng.uniform(0.5, 10))
        far_side.mend()

    def _victim(self, *, may_end: bool) -> psutil.Process:
        workers = self.cluster.by_role[self.rng.choice(ROLES)]
        if may_end:
            workers = workers[1:]  # The first one must live through the whole run.
        return self.rng.choice(workers).process()


class RouterFaults(Faults):
    """Most of these hit the router that carries the gateway's streams."""

    pause_range_s = (2, 8)

    def choices(self) -> list[Callable[[], None]]:
        first_router, *_ = self.cluster.routers
        if self.cluster.gateways_routers() == [first_router]:  # It must not end.
            return [self.freeze_router_until_it_is_left]
        twice = [self.kill_gateways_router, self.drain_gateways_router]
        once = [self.kill_any_router, self.freeze_router]
        return 2 * twice + once

    def kill_gateways_router(self) -> None:
        self._victim(self.cluster.gateways_routers()).kill()

    def drain_gateways_router(self) -> None:
        self._victim(self.cluster.gateways_routers()).terminate()

    def kill_any_router(self) -> None:
        """The Python client chooses its router by itself."""
        self._victim(self.cluster.routers).kill()

    def freeze_router(self) -> None:
        """Workers, the gateway and the Python client each give up on it after a different time."""
        victim = self.rng.choice(self.cluster.routers).process()
        self._freeze(victim, self.rng.uniform(0.5, ROUTER_IS_LEFT_S))

    def freeze_router_until_it_is_left(self) -> None:
        self._freeze(self.cluster.routers[0].process(), ROUTER_IS_LEFT_S)

    def _freeze(self, victim: psutil.Process, duration_s: float) -> None:
        victim.suspend()
        self.ended.wait(duration_s)
        victim.resume()

    def _victim(self, candidates: list[Service]) -> psutil.Process:
        """Returns a router that may end, and saves its counts."""
        mortal = self.cluster.routers[1:]
        router = self.rng.choice([each for each in candidates if each in mortal] or mortal)
        self.cluster.save_counts(router)
        return router.process()


class RedisFaults(Faults):
    pause_range_s = (5, 20)

    def choices(self) -> list[Callable[[], None]]:
        return [self.restart_redis, self.restart_redis, self.stop_redis, self.flush_redis]

    def restart_redis(self) -> None:
        self.cluster.redis.signal(signal.SIGKILL)
        time.sleep(self.rng.uniform(0.5, 8))
        self.cluster.redis.start()

    def stop_redis(self) -> None:
        self.cluster.redis.signal(signal.SIGSTOP)
        time.sleep(self.rng.uniform(0.5, 8))
        self.cluster.redis.signal(signal.SIGCONT)

    def flush_redis(self) -> None:
        self.cluster.redis.client.flushall()


class DiskFaults(Faults):
    """Each of these strikes many pages of the run's disk cache, so that some are read soon."""

    pause_range_s = (4, 12)

    def choices(self) -> list[Callable[[], None]]:
        return [self.flip_bits_on_disk, self.cut_off_files, self.delete_files]

    def flip_bits_on_disk(self) -> None:
        self._damage_pages(self._flip_bit)

    def cut_off_files(self) -> None:
        self._damage_pages(lambda path: os.truncate(path, self._offset_in(path)))

    def delete_files(self) -> None:
        self._damage_pages(Path.unlink)

    def _damage_pages(self, damage: Callable[[Path], None]) -> None:
        for path in list(self.cluster.disk_folder.rglob(f"*{PAGE_SUFFIX}")):
            if self.rng.random() < DAMAGED_SHARE:
                with suppress(FileNotFoundError):  # It has just been evicted.
                    damage(path)

    def _flip_bit(self, path: Path) -> None:
        offset = self._offset_in(path)
        with path.open("r+b") as file:
            if byte := os.pread(file.fileno(), 1, offset):
                os.pwrite(file.fileno(), bytes([byte[0] ^ 1 << self.rng.randrange(8)]), offset)

    def _offset_in(self, path: Path) -> int:
        return self.rng.randrange(max(1, path.stat().st_size))
