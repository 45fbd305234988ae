"""What one router and one gateway relay for a second of their CPU time.

The workers are real, but run a model so small that its steps take next to no time.
"""

import argparse
import asyncio
import time

import psutil
import uvloop
from pydantic import PositiveInt

from benchmarks import command
from benchmarks.servers import RunningServer, Server, kvrelay_server, running

_INSTANT = {
    "num_hidden_layers": "1",
    "hidden_size": "32",
    "intermediate_size": "32",
    "num_attention_heads": "1",
    "num_key_value_heads": "1",
    "tie_word_embeddings": "false",  # or it would repeat one token
}
_PARTS = ("router", "gateway")


async def relay(
    started: RunningServer, streams: int, each: int, prompt: int, reply: int
) -> list[float]:
    """Wall time, the CPU time of each part, and the events that the client got."""
    parts = [next(p for p in started.processes() if name in p.cmdline()) for name in _PARTS]

    async def client() -> int:
        return sum(
            [len((await started.target.send(prompt, reply)).arrivals_s) for _ in range(each)]
        )

    before = [time.perf_counter(), *map(_cpu_s, parts)]
    events = sum(await asyncio.gather(*(client() for _ in range(streams))))
    after = [time.perf_counter(), *map(_cpu_s, parts)]
    return [*(b - a for a, b in zip(before, after, strict=True)), events]


def _cpu_s(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


async def measure(server: Server, streams: int, reply: int) -> None:
    async with running(server) as started:
        await relay(started, streams, 1, 32, 8)
        tokens = streams * reply
        wall_s, router_s, gateway_s, events = await relay(started, streams, 1, 32, reply)
        print(f"{streams} streams of 32 in, {reply} out, at {tokens / events:.2f} tokens an event:")
        _print("token", tokens, wall_s, router_s, gateway_s)
        wall_s, router_s, gateway_s, _ = await relay(started, 16, streams // 4 + 1, 1000, 1)
        print("16 clients' requests of 1,000 in, 1 out:")
        _print("request", 16 * (streams // 4 + 1), wall_s, router_s, gateway_s)


def _print(unit: str, count: int, wall_s: float, router_s: float, gateway_s: float) -> None:
    print(
        f"  {count / (router_s + gateway_s):,.0f} {unit}s/s a core, for both parts together "
        f"({count / wall_s:,.0f} by the clock)\n"
        f"  a {unit} costs the router {1e6 * router_s / count:,.0f} µs "
        f"and the gateway {1e6 * gateway_s / count:,.0f} µs"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    command.add_model_flags(parser)
    parser.add_argument(
        "--streams", type=command.validated(PositiveInt), default=128, help="(default %(default)s)"
    )
    parser.add_argument(
        "--tokens",
        type=command.validated(PositiveInt),
        default=384,
        help="of each (default %(default)s)",
    )
    parser.set_defaults(shape=list(_INSTANT.items()))
    args = parser.parse_args()
    flags = [*command.MODES["disaggregated"], "--max-num-seqs", str(args.streams)]
    with command.model_folder(args) as folder:
        server = kvrelay_server("kvrelay", folder, [*flags, *command.engine_flags(args)])
        uvloop.run(measure(server, args.streams, args.tokens))


if __name__ == "__main__":
    command.run(main)
