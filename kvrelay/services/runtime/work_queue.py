"""Runs slow work on background threads, in an order that gets a small job past a backlog."""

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
    """The limits on a queue's waiting jobs."""

    jobs: int
    held_bytes: int
    refusal: str  # the message of the OverloadedError for a job that does not fit


class WorkQueue:
    """A thread pool that takes the cheapest, the newest and the oldest job in turn.

    Clients cannot be told apart, so they cannot be given turns. Taking the cheapest and the newest
    gets a job past another client's backlog, and taking the oldest means that no job starves.

    With `returns_memory`, what a job has freed goes back to the system. Otherwise malloc keeps it
    for that thread, and the peaks of all queues add up.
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
        self._name = name
        self._returns_memory = returns_memory
        self._capacity = capacity
        self._unstarted_threads = threads
        self._niceness = niceness
        self._waiting: list[_Job] = []  # the oldest first
        self._turns = itertools.cycle(("cheapest", "newest", "oldest"))
        self._changed = threading.Condition()

    def submit(self, work: Callable[[], Result], cost: int, held_bytes: int = 0) -> Future[Result]:
        """Queues a job, and returns the future of its result.

        `cost` is an estimate, in any unit. `held_bytes` is the memory that the caller holds while
        it waits. If the queue is full, the jobs that hold the most fail with OverloadedError.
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
        """Refuses the largest jobs until the rest fit, but never the last that holds memory.

        A job that holds no memory does not count, and is never refused.
        """
        holders = [job for job in self._waiting if job.held_bytes]
        held_bytes = sum(job.held_bytes for job in holders)
        while len(holders) > 1:
            fits = len(holders) <= capacity.jobs and held_bytes <= capacity.held_bytes
            if fits:
                break
            # Among jobs of equal size, the newest is refused.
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
            # On Linux, this affects only this thread and the processes that it starts.
            os.nice(self._niceness)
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
    except BaseException as error:  # A panic in a Rust extension is not an Exception.
        traceback.clear_frames(error.__traceback__)  # The frames may hold a large prompt.
        job.future.set_exception(error)
    finally:
        # An error's traceback refers to this frame. If the frame still referred to the job, and so
        # to the error, only the garbage collector could free them.
        del job
