"""Counts a store's failures, and logs each kind of fault once, however many pages it strikes."""

import logging
import threading
import time
from enum import Enum

logger = logging.getLogger(__name__)

_QUIET_S = 600.0  # A fault that has not been seen for this long is logged again.


class Fault(Enum):
    """Each value is a line of the log, which is completed by the folder and the cause."""

    FOLDER = "The disk cache %s takes no new pages until its folder can be used: %s."
    REPLACED = "The disk cache %s has lost its pages, which will be computed again: %s."
    WRITE = "The disk cache %s cannot keep all new pages, and serves those that it has: %s."
    READ = "The disk cache %s has pages that cannot be read, which will be computed again: %s."
    DROP = "The disk cache %s has wrong pages, so delete it before a worker starts on it: %s."
    VERSION = "The disk cache %s has pages that this release can only evict: %s."


class FaultLog:
    """It is thread-safe, and never waits for the disk."""

    def __init__(self, folder: str) -> None:
        self.failures = 0
        self._folder = folder
        self._lock = threading.Lock()
        self._last_seen_s: dict[Fault, float] = {}

    def count(self, failures: int = 1) -> None:
        with self._lock:
            self.failures += failures

    def is_recent(self, fault: Fault) -> bool:
        last_seen_s = self._last_seen_s.get(fault)
        return last_seen_s is not None and time.monotonic() - last_seen_s < _QUIET_S

    def report(self, fault: Fault, cause: str) -> None:
        with self._lock:
            is_known = self.is_recent(fault)
            self._last_seen_s[fault] = time.monotonic()
        if not is_known:
            logger.warning(fault.value, self._folder, cause)


def cause_of(error: Exception) -> str:
    text = getattr(error, "strerror", None) or str(error)
    return text[:1].lower() + text[1:]
