"""Measures a KV handoff: the delay until its commit, and its bandwidth beside bare NIXL's.

The bandwidth is measured on the direct path and on the staged one. Set UCX_TLS=tcp for TCP. Host
memory stands in for a GPU's, so staging costs four copies by the CPU that a GPU would make itself.
"""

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
from kvrelay.engine.cache.pages import PageRef
from kvrelay.errors import StartError
from kvrelay.graph.cache_specs import PAGE_TOKENS, page_bytes
from kvrelay.kernels.memory import Pool, host_pool
from kvrelay.kvtransfer.nixl.agent import Agent, Region, RemoteEndpoint
from kvrelay.kvtransfer.nixl.endpoint import KvEndpoint
from kvrelay.kvtransfer.nixl.writer import KvWriter, WriteOutcome
from kvrelay.kvtransfer.outgoing import Write
from kvrelay.kvtransfer.reshard import Heads
from kvrelay.models.registry import describe_model

_PROMPT_TOKENS = 2048
_PAGES = _PROMPT_TOKENS // PAGE_TOKENS
# A pool has room for this many prompts, so that a write finds neither end in the CPU's caches.
_PROMPTS = 8
_POOL_PAGES = _PROMPTS * _PAGES
_PASSES = 4  # over the pool. The first one is a warm-up.
_RECEIVER = "receiver"
# Each span runs between two of the events that benchmarks.probes records.
_SPANS = {
    "prefill": ("Reserve", "computed"),
    "last chunk to last write": ("computed", "written"),
    "last chunk to commit": ("computed", "Commit"),
}

WritePrompt = Callable[[int], None]  # It takes the index of a prompt in the pool.


def _receive(pipe: Connection, size_bytes: int) -> None:
    """Offers a pool for writing. When asked, it says whether every byte has been written."""
    pool = host_pool(size_bytes, _POOL_PAGES, shared=True)
    kv_endpoint = KvEndpoint(_RECEIVER, [pool], loopback=True)
    pipe.send(kv_endpoint.open(1).result())
    pipe.recv()
    pipe.send(bool(pool.memory.min()))


def _receive_staged(pipe: Connection, size_bytes: int) -> None:
    """Is `_receive` for a staged link."""
    from benchmarks import staged_link  # It imports torch, which the other receivers do without.

    pool = host_pool(size_bytes, _POOL_PAGES, shared=False)
    staged_link.receive(pipe, [[pool.memory]], [Heads(total=1, size_bytes=size_bytes)])
    pipe.recv()
    pipe.send(bool(pool.memory.min()))


@contextmanager
def _receiver(receive: Callable[[Connection, int], None], size_bytes: int) -> Iterator[Connection]:
    """Gives the pipe to a pool in another process, like a decode worker's. All must get written."""
    context = multiprocessing.get_context("spawn")
    our_end, their_end = context.Pipe()
    process = context.Process(target=receive, args=(their_end, size_bytes), daemon=True)
    process.start()
    their_end.close()
    yield our_end
    our_end.send("done")
    is_all_written = our_end.recv()
    if not is_all_written:
        raise StartError("Some bytes did not arrive.")
    process.join()


def _bare_writer(pool: Pool, remote: RemoteEndpoint) -> WritePrompt:
    """Returns a writer that sends a prompt as one descriptor, and spins until it has arrived."""
    agent = Agent("bare", [Region.of(pool)], loopback=True)
    native = agent.native
    nixl = agent.nixl
    native.loadRemoteMD(remote.metadata)
    prompt_bytes = _PAGES * pool.page_bytes
    device_id = 0

    def descriptors(pool_address: int, prompt: int) -> object:
        row = [pool_address + prompt * prompt_bytes, prompt_bytes, device_id]
        return nixl.nixlXferDList(nixl.DRAM_SEG, np.array([row], np.uint64))

    def write(prompt: int) -> None:
        source = descriptors(pool.address, prompt)
        destination = descriptors(remote.regions[0].address, prompt)
        handle = native.createXferReq(nixl.NIXL_WRITE, source, destination, _RECEIVER, b"", [])
        status = native.postXferReq(handle, b"")
        while status == nixl.NIXL_IN_PROG:
            status = native.getXferStatus(handle)
        native.releaseXferReq(handle)

    return write


def _handoff_writer(pool: Pool, remote: RemoteEndpoint, *, one_by_one: bool) -> WritePrompt:
    """Returns a writer that sends a prompt in chunks, between scattered pages, as a handoff does.

    With `one_by_one`, each write waits for the one before it. A prefill worker does not wait.
    """
    name = "one-by-one" if one_by_one else "queued"
    heads = Heads(total=1, size_bytes=pool.page_bytes)
    kv_writer = KvWriter(name, [pool], [heads], loopback=True)
    kv_writer.connect(_RECEIVER, [remote])
    writes_by_prompt = _chunked_writes(pool)

    def write(prompt: int) -> None:
        futures = []
        for chunk in writes_by_prompt[prompt]:
            future = kv_writer.write(chunk)
            futures.append(future)
            if one_by_one:
                future.result()
        if not WriteOutcome.together([future.result() for future in futures]):
            raise StartError("A write failed.")

    return write


@contextmanager
def _staged_writer(pool: Pool) -> Iterator[WritePrompt]:
    """Gives a writer that sends the same chunks through a staging buffer at each end."""
    from benchmarks import staged_link

    heads = Heads(total=1, size_bytes=pool.page_bytes)
    writes_by_prompt = _chunked_writes(pool)
    with _receiver(_receive_staged, pool.page_bytes) as pipe:
        sender = staged_link.StagedSender(pipe, [[pool.memory]], [heads])

        def write(prompt: int) -> None:
            if not all(sender.write(writes_by_prompt[prompt])):
                raise StartError("A write failed.")

        yield write
        sender.close()


def _chunked_writes(pool: Pool) -> list[list[Write]]:
    """Returns the writes of each prompt: one for each step, between scattered pages."""
    sources = _shuffled_pages(pool)
    destinations = _shuffled_pages(pool)
    chunk_pages = EngineOptions().step_tokens // PAGE_TOKENS

    def writes_of(prompt: int) -> list[Write]:
        starts = range(prompt * _PAGES, (prompt + 1) * _PAGES, chunk_pages)
        chunks = [slice(start, start + chunk_pages) for start in starts]
        return [Write("prompt", _RECEIVER, sources[chunk], destinations[chunk]) for chunk in chunks]

    return [writes_of(prompt) for prompt in range(_PROMPTS)]


def _shuffled_pages(pool: Pool) -> tuple[PageRef, ...]:
    pages = random.sample(range(pool.pages), pool.pages)
    return tuple(PageRef(0, 0, page) for page in pages)


def throughputs(size_bytes: int) -> dict[str, list[float]]:
    """Returns each writer's rates in GB/s, for pages of this size.

    The writers take turns, and each has a receiver of its own.
    """
    pool = host_pool(size_bytes, _POOL_PAGES, shared=False)
    pool.memory[:] = 1  # A receiver's pool starts as zeros, so a byte that was missed shows.
    prompt_gb = _PAGES * size_bytes / 1e9
    with ExitStack() as stack:

        def new_receiver() -> RemoteEndpoint:
            endpoint: RemoteEndpoint = stack.enter_context(_receiver(_receive, size_bytes)).recv()
            return endpoint

        writers = {
            "bare write": _bare_writer(pool, new_receiver()),
            "handoff": _handoff_writer(pool, new_receiver(), one_by_one=False),
            "handoff, one by one": _handoff_writer(pool, new_receiver(), one_by_one=True),
            "handoff, staged": stack.enter_context(_staged_writer(pool)),
        }
        rates: dict[str, list[float]] = {name: [] for name in writers}
        for turn in range(_PASSES * _PROMPTS):
            for index, (name, write) in enumerate(writers.items()):
                # The writers stay apart in the pool, so that none warms the cache for the next.
                prompt = (turn + index * _PROMPTS // len(writers)) % _PROMPTS
                began_s = time.perf_counter()
                write(prompt)
                rates[name].append(prompt_gb / (time.perf_counter() - began_s))
    return {name: values[_PROMPTS:] for name, values in rates.items()}


async def spans_ms(folder: Path, flags: list[str], repeat: int) -> dict[str, list[float]]:
    """Returns the length of each of `_SPANS` in a real cluster, for each of `repeat` prompts."""
    times_ms: dict[str, list[float]] = {name: [] for name in _SPANS}
    with probed() as probes:
        async with running(kvrelay_server("kvrelay", folder, flags), probes.env) as started:
            await started.warm_up()
            for _ in range(repeat):
                probes.clear()
                await started.target.send(_PROMPT_TOKENS, 2)
                times_s = probes.latest_times_s()
                for name, (first, last) in _SPANS.items():
                    if first not in times_s or last not in times_s:
                        raise StartError(f"The workers noted only {', '.join(times_s)}.")
                    times_ms[name].append(1000 * (times_s[last] - times_s[first]))
    return times_ms


def _print_figures(figures: dict[str, list[float]], unit: str) -> None:
    """Prints each figure's median and range, and its share of the first figure."""
    baseline = next(iter(figures))
    baseline_median = statistics.median(figures[baseline])
    for name, values in figures.items():
        median = statistics.median(values)
        spread = f"({rounded(min(values))} to {rounded(max(values))})"
        share = "" if name == baseline else f"{median / baseline_median:.2%} of the {baseline}"
        print(f"  {name:<26}{rounded(median):>7} {unit:<5}{spread:<20}{share}".rstrip(), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    command.add_model_flags(parser)
    parser.add_argument(
        "--repeat", type=command.positive_int, default=7, help="prompts (default %(default)s)"
    )
    parser.add_argument(
        "--page-kib",
        type=command.positive_int,
        help="measure only the bandwidth, with pages of this size and no model",
    )
    args = parser.parse_args()
    if args.page_kib:
        _print_figures(throughputs(args.page_kib << 10), "GB/s")
        return
    with command.model_folder(args) as folder:
        size_bytes = page_bytes(describe_model(folder).layout.groups[0], "bfloat16")
        print(f"{_PROMPT_TOKENS:,} tokens, {_PAGES * size_bytes / 1e6:.1f} MB. Medians and ranges:")
        flags = [*command.MODES["disaggregated"], *command.engine_flags(args)]
        _print_figures(uvloop.run(spans_ms(folder, flags, args.repeat)), "ms")
        _print_figures(throughputs(size_bytes), "GB/s")


if __name__ == "__main__":
    command.run(main)
