"""Runs a real worker on the CPU's kernels, whose handoffs take its pools for a GPU's.

So a link is staged unless UCX_TLS has cuda_ipc. The slots are smaller than a page, and the worker
prints how many are in use whenever that changes.
"""

import os
import signal
import sys
import time
from dataclasses import replace
from types import SimpleNamespace

STAGED_WORKER = [sys.executable, "-P", __file__]
SLOT_BYTES = 4096
STOP_BEFORE_WRITE = signal.SIGUSR1  # the process stops with a write to a lent slot about to go out
FAIL_WRITE = signal.SIGUSR2  # the next write is reported to have failed after it began
HOLD_COPIES = signal.SIGWINCH  # no copy to or from the pools ends, until it is sent again
HELD_NOTICE = "A copy is held."
_POLL_S = 0.005


def _say(line):
    os.write(sys.stdout.fileno(), f"{line}\n".encode())


def _pretend_to_have_a_gpu():
    import torch

    from kvrelay.kernels.cuda import staging_sizes
    from kvrelay.kernels.cuda.device import Device
    from kvrelay.kvtransfer.nixl.agent import Agent
    from kvrelay.kvtransfer.staging.buffer import StagingBuffer
    from kvrelay.services.worker import kv_transport, main

    def with_gpu_pools(open_side):
        def open_with_gpu_pools(name, executor, runner, *arguments, **options):
            stand_in = SimpleNamespace(
                pools=[replace(pool, gpu=0, fd=None) for pool in runner.pools]
            )
            return open_side(name, executor, stand_in, *arguments, **options)

        return open_with_gpu_pools

    def open_buffer(runner, heads, *, shared):
        device = Device("float32")
        pools = [torch.from_numpy(pool.memory) for pool in runner.pools]
        return device, StagingBuffer(device, pools, heads, shared=shared)

    staging_sizes.STAGING_SLOT_BYTES = SLOT_BYTES
    Agent.memory_type = lambda self, regions: self.nixl.DRAM_SEG  # UCX then takes the pools.
    kv_transport._open_buffer = open_buffer
    main.open_inbound = with_gpu_pools(main.open_inbound)
    main.open_outbound = with_gpu_pools(main.open_outbound)


def _sabotage():
    from kvrelay.kvtransfer.nixl.writer import KvWriter
    from kvrelay.kvtransfer.staging.buffer import StagingBuffer
    from kvrelay.kvtransfer.staging.slots import Slots

    armed = set()
    for signum in (STOP_BEFORE_WRITE, FAIL_WRITE, HOLD_COPIES):
        signal.signal(signum, lambda signum, _: armed.symmetric_difference_update({signum}))
    begin = KvWriter._begin
    views = StagingBuffer._views
    grant_pending = Slots._grant_pending

    def faulty_begin(self, write, transfer):
        if STOP_BEFORE_WRITE in armed:
            armed.remove(STOP_BEFORE_WRITE)
            signal.raise_signal(signal.SIGSTOP)
        if FAIL_WRITE in armed:
            armed.remove(FAIL_WRITE)
            transfer.outcome.may_land = True
        begin(self, write, transfer)

    def held_views(self, slot, fragment):
        if HOLD_COPIES in armed:
            _say(HELD_NOTICE)
        while HOLD_COPIES in armed:
            time.sleep(_POLL_S)
        return views(self, slot, fragment)

    def grant_and_report(self):
        grant_pending(self)
        _say(f"Slots in use: {self.used}.")

    KvWriter._begin = faulty_begin
    StagingBuffer._views = held_views
    Slots._grant_pending = grant_and_report


if __name__ == "__main__":
    from kvrelay.cli.main import main

    _pretend_to_have_a_gpu()
    _sabotage()
    main()
