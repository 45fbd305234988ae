"""A prompt's handoff beside a bare NIXL write, and the time from its last chunk to its commit."""

import argparse
import multiprocessing
import random
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import uvloop

from benchmarks import command
from benchmarks.probes import probed
from benchmarks.results import rounded
from benchmarks.servers import kvrelay_server, running
from kvrelay.config.engine import EngineOptions
from kvrelay.engine.cache.kv_cache import PageRef
from kvrelay.errors import StartError
from kvrelay.graph.cache_specs import PAGE_TOKENS, page_bytes
from kvrelay.kernels.memory import Pool, host_pool
from kvrelay.kvtransfer.nixl.agent import Agent, Region, RemoteEndpoint
from kvrelay.kvtransfer.nixl.endpoint import KvEndpoint
from kvrelay.kvtransfer.nixl.registered_memory import RegisteredMemory
from kvrelay.kvtransfer.nixl.writer import KvWriter, Outcome
from kvrelay.kvtransfer.reshard import Heads
from kvrelay.kvtransfer.sender import Write
from kvrelay.models.registry import describe_model

_PROMPT_TOKENS = 2048
_PAGES = _PROMPT_TOKENS // PAGE_TOKENS
_PROMPTS = 8  # in a pool, so that a write finds neither end in a cache
_RECEIVER = "receiver"


def _receive(pipe: Connection, size_bytes: int) -> None:
    pool = host_pool(size_bytes, _PROMPTS * _PAGES, shared=True)
    kv_endpoint = KvEndpoint(_RECEIVER, RegisteredMemory([pool]), loopback=True)
    pipe.send(kv_endpoint.open(1).result())
    pipe.recv()
    pipe.send(int(pool.memory.min()))


@contextmanager
def _receiver(size_bytes: int) -> Iterator[RemoteEndpoint]:
    """A pool in another process, as a decode worker has it. All of it must get written."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_receive, args=(theirs, size_bytes), daemon=True)
    process.start()
    theirs.close()
    yield ours.recv()
    ours.send("done")
    if not ours.recv():
        raise StartError("Some bytes did not arrive.")
    process.join()


def _bare_writer(pool: Pool, remote: RemoteEndpoint) -> Callable[[int], None]:
    """One descriptor for the whole prompt, and a spin until it has landed."""
    agent = Agent("bare", [Region(pool.address, pool.page_bytes, pool.pages)], loopback=True)
    native, nixl, size_bytes = agent.native, agent.nixl, _PAGES * pool.page_bytes
    native.loadRemoteMD(remote.metadata)

    def write(prompt: int) -> None:
        rows = [[a + prompt * size_bytes, size_bytes, 0] for a in addresses]
        ends = [nixl.nixlXferDList(nixl.DRAM_SEG, np.array([row], np.uint64)) for row in rows]
        handle = native.createXferReq(nixl.NIXL_WRITE, *ends, _RECEIVER, b"", [])
        status = native.postXferReq(handle, b"")
        while status == nixl.NIXL_IN_PROG:
            status = native.getXferStatus(handle)
        native.releaseXferReq(handle)

    addresses = (pool.address, remote.regions[0].address)
    return write


def _our_writer(pool: Pool, remote: RemoteEndpoint, *, wait: bool) -> Callable[[int], None]:
    """A write for each chunk, between pages that are scattered at both ends. `wait` begins each
    only once the last has been reported, which a prefill worker does not do.
    """
    kv_writer = KvWriter(
        f"outlet-{wait}", RegisteredMemory([pool]), [Heads(1, pool.page_bytes)], loopback=True
    )
    kv_writer.connect(_RECEIVER, [remote])
    ends = [
        [PageRef(0, 0, p) for p in random.sample(range(pool.pages), pool.pages)] for _ in range(2)
    ]
    chunk = EngineOptions().step_tokens // PAGE_TOKENS

    def write(prompt: int) -> None:
        ended = []
        for at in range(prompt * _PAGES, (prompt + 1) * _PAGES, chunk):
            sources, destinations = (tuple(slots[at : at + chunk]) for slots in ends)
            ended.append(kv_writer.write(Write("prompt", _RECEIVER, sources, destinations)))
            if wait:
                ended[-1].result()
        if not Outcome.together([future.result() for future in ended]):
            raise StartError("A write failed.")

    return write


def throughputs(size_bytes: int) -> dict[str, list[float]]:
    """In GB/s. The writers take turns, each with a receiver of its own."""
    pool = host_pool(size_bytes, _PROMPTS * _PAGES, shared=False)
    pool.memory[:] = 1
    with ExitStack() as stack:
        remotes = [stack.enter_context(_receiver(size_bytes)) for _ in range(3)]
        writers = {
            "bare write": _bare_writer(pool, remotes[0]),
            "handoff": _our_writer(pool, remotes[1], wait=False),
            "handoff, one by one": _our_writer(pool, remotes[2], wait=True),
        }
        rates: dict[str, list[float]] = {name: [] for name in writers}
        for turn in range(4 * _PROMPTS):
            for offset, (name, write) in enumerate(writers.items()):
                began_s = time.perf_counter()
                write((turn + offset * _PROMPTS // 3) % _PROMPTS)
                rates[name].append(_PAGES * size_bytes / (time.perf_counter() - began_s) / 1e9)
    return {name: values[_PROMPTS:] for name, values in rates.items()}


async def commits(folder: Path, flags: list[str], repeat: int) -> dict[str, list[float]]:
    """In ms, from a real cluster. A prefill lasts from the reservation to the last chunk's end."""
    spans = {
        "prefill": ("Reserve", "computed"),
        "last chunk to last write": ("computed", "written"),
        "last chunk to commit": ("computed", "Commit"),
    }
    times_ms: dict[str, list[float]] = {name: [] for name in spans}
    with probed() as (env, take):
        async with running(kvrelay_server("kvrelay", folder, flags), env) as started:
            await started.target.send(512, 8)
            for _ in range(repeat):
                take()
                await started.target.send(_PROMPT_TOKENS, 2)
                moments = take()
                for name, (first, last) in spans.items():
                    if not (first in moments and last in moments):
                        raise StartError(f"The workers noted only {', '.join(moments)}.")
                    times_ms[name].append(1000 * (moments[last][-1] - moments[first][-1]))
    return times_ms


def _print(figures: dict[str, list[float]], unit: str) -> None:
    first, whole_value = next((name, statistics.median(v)) for name, v in figures.items())
    for name, values in figures.items():
        median = statistics.median(values)
        spread = f"({rounded(min(values))} to {rounded(max(values))})"
        share = "" if name == first else f"{median / whole_value:.2%} of the {first}"
        print(f"  {name:<26}{rounded(median):>7} {unit:<5}{spread:<20}{share}".rstrip(), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    command.add_model_flags(parser)
    parser.add_argument("--repeat", type=int, default=7, help="prompts (default %(default)s)")
    args = parser.parse_args()
    with command.model_folder(args) as folder:
        size_bytes = page_bytes(describe_model(folder).layout.groups[0], "bfloat16")
        print(f"{_PROMPT_TOKENS:,} tokens, {_PAGES * size_bytes / 1e6:.1f} MB. Medians and ranges:")
        flags = [*command.MODES["disaggregated"], *command.engine_flags(args)]
        _print(uvloop.run(commits(folder, flags, args.repeat)), "ms")
        _print(throughputs(size_bytes), "GB/s")


if __name__ == "__main__":
    command.run(main)
