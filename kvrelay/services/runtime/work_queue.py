"""Slow work on threads of its own, in an order that gets a small job past a backlog."""

import itertools
import os
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, TypeVar

from kvrelay.errors import OverloadedError
from kvrelay.services.runtime import allocator

Result = TypeVar("Result")


@dataclass(eq=False)
class _Job:
    work: Callable[[], Any]
    cost: int
    held_bytes: int
    future: Future[Any]


@dataclass(frozen=True)
class Capacity:
    """For the jobs that wait."""

    jobs: int
    held_bytes: int
    refusal: str


class WorkQueue:
    """Takes the cheapest, the newest and the oldest job in turn.

    Clients cannot be told apart, so this is what fairness there can be. The first two turns get a
    job past a backlog, and the third lets none starve.
    """

    def __init__(
        self,
        name: str,
        capacity: Capacity | None = None,
        *,
        threads: int = 1,
        niceness: int = 0,
        returns_memory: bool = False,
    ) -> None:
        """With `returns_memory`, what a job has freed goes back to the system. Otherwise malloc
        keeps it for that thread, and the peaks of all queues add up.
        """
        self._name = name
        self._returns_memory = returns_memory
        self._capacity = capacity
        self._unstarted_threads = threads
        self._niceness = niceness
        self._waiting: list[_Job] = []  # the oldest first
        self._turns = itertools.cycle(("cheapest", "newest", "oldest"))
        self._changed = threading.Condition()

    def submit(self, work: Callable[[], Result], cost: int, held_bytes: int = 0) -> Future[Result]:
        """`cost` is a guess, in any unit. `held_bytes` is the memory that the caller holds while it
        waits. If the queue is full, the jobs that hold most fail with OverloadedError.
        """
        job = _Job(work, cost, held_bytes, Future())
        with self._changed:
            self._waiting.append(job)
            if self._capacity:
                self._refuse_excess(self._capacity)
            if self._unstarted_threads:
                self._unstarted_threads -= 1
                threading.Thread(target=self._work_forever, name=self._name, daemon=True).start()
            self._changed.notify()
        job.future.add_done_callback(self._withdraw_if_cancelled)
        return job.future

    def _refuse_excess(self, capacity: Capacity) -> None:
        """A job that holds nothing is never refused, and neither is one that waits alone."""
        holders = [job for job in self._waiting if job.held_bytes]
        held_bytes = sum(job.held_bytes for job in holders)
        while len(holders) > 1 and (
            len(holders) > capacity.jobs or held_bytes > capacity.held_bytes
        ):
            largest = max(reversed(holders), key=attrgetter("held_bytes"))
            holders.remove(largest)
            held_bytes -= largest.held_bytes
            self._waiting.remove(largest)
            if largest.future.set_running_or_notify_cancel():
                largest.future.set_exception(OverloadedError(capacity.refusal))

    def _withdraw_if_cancelled(self, future: Future[Any]) -> None:
        if future.cancelled():
            with self._changed:
                self._waiting = [job for job in self._waiting if job.future is not future]

    def _work_forever(self) -> None:
        if self._niceness:
            os.nice(self._niceness)  # on Linux, of this thread and the processes that it starts
        while True:
            _run(self._take())
            if self._returns_memory:
                allocator.trim()

    def _take(self) -> _Job:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting)
            match next(self._turns):
                case "cheapest":
                    job = min(self._waiting, key=attrgetter("cost"))
                case "newest":
                    job = self._waiting[-1]
                case _:
                    job = self._waiting[0]
            self._waiting.remove(job)
            return job


def _run(job: _Job) -> None:
    if not job.future.set_running_or_notify_cancel():
        return
    try:
        job.future.set_result(job.work())
    except BaseException as error:  # a panic in Rust code is no Exception
        traceback.clear_frames(error.__traceback__)  # they may hold much text
        job.future.set_exception(error)
    finally:
        del job  # an error's traceback holds this frame, which must not hold the error in turn
