"""Runs kvrelay with a disk that pauses before each batch of writes."""

import runpy
import time

from kvrelay.tiers.disk_threads import DiskThreads

_PAUSE_S = 0.3
_write = DiskThreads.write


def _write_late(self, pages):
    self._writer.submit(time.sleep, _PAUSE_S)
    return _write(self, pages)


if __name__ == "__main__":
    DiskThreads.write = _write_late
    runpy.run_module("kvrelay", run_name="__main__")
