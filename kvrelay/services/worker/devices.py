"""Where a worker on a GPU differs from one on the CPU. Only the former imports torch here."""

import logging

from kvrelay.config.engine import EngineOptions
from kvrelay.engine.runner.runner import Runner
from kvrelay.engine.sampling.masks import Masks
from kvrelay.errors import StartError
from kvrelay.kernels.backend import Program
from kvrelay.kernels.choice import INTERPRETER, TRITON, open_backend, use_interpreter
from kvrelay.kvtransfer.nixl.registered_memory import RegisteredMemory, why_unregistrable
from kvrelay.preflight.memory.host import GIB, host_memory

logger = logging.getLogger(__name__)


def open_runner(
    kernels: str, program: Program, options: EngineOptions, masks: Masks | None, gpu: int = 0
) -> Runner:
    if kernels not in (TRITON, INTERPRETER):
        return Runner(open_backend(kernels, program), masks)
    if kernels == INTERPRETER:
        use_interpreter()
    from kvrelay.engine.runner.device_runner import DeviceRunner
    from kvrelay.kernels.cuda.opening import GpuSettings, open_triton

    placement = GpuSettings(
        gpu if kernels == TRITON else None,
        options.max_num_seqs,
        graphs=not options.enforce_eager,
        offload_bytes=int(options.cpu_offload_gb * GIB),
    )
    runner = DeviceRunner(open_triton(program, placement), masks)
    if kernels == TRITON:
        runner.warm_up()
    return runner


def register_memory(name: str, runner: Runner, ranks: int, *, loopback: bool) -> RegisteredMemory:
    """To be called on the thread that will register the pools. All ranks may share this host."""
    if runner.pools[0].gpu is None:
        return RegisteredMemory(runner.pools)
    from kvrelay.engine.runner.device_runner import DeviceRunner
    from kvrelay.kvtransfer.nixl.staging import Staging

    assert isinstance(runner, DeviceRunner)
    device = runner.backend.device
    device.enter()
    if not (cause := why_unregistrable(name, runner.pools, loopback=loopback)):
        return RegisteredMemory(runner.pools, before_write=lambda _: device.enter())

    problem = f"UCX cannot register GPU memory ({cause}), so KV goes through pinned host memory"
    size_bytes = ranks * sum(pool.page_bytes * pool.pages for pool in runner.pools)
    if size_bytes > (usable_bytes := host_memory().usable_bytes):
        raise StartError(
            f"{problem}. That takes {size_bytes / GIB:.1f} GiB, and {usable_bytes / GIB:.1f} are "
            "usable. Lower --kv-cache-tokens, or let UCX_TLS include cuda_copy and cuda_ipc."
        )
    logger.warning("%s: %.1f GiB of it, and two more copies a page.", problem, size_bytes / GIB)
    staging = Staging(runner)
    return RegisteredMemory(staging.pools, staging.before_write, staging.after_commit)
