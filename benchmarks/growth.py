"""Measures time and memory at ten times the usual streams and prompt, beside their limits."""

import argparse
import asyncio
import time
from dataclasses import dataclass
from pathlib import Path

import uvloop

from benchmarks import command
from benchmarks.arithmetic import kv_bytes, least_s
from benchmarks.ceilings import measure_ceilings
from benchmarks.servers import kvrelay_server, running
from kvrelay.models.registry import describe_model

_EXTRA_POOL_TOKENS = 1024
_HEADINGS = ["time, s", "limit, s", "PSS, GB", "KV, GB", "not KV, GB"]


@dataclass(frozen=True)
class Load:
    """Some equal requests that are sent at once."""

    streams: int
    prompt_tokens: int
    reply_tokens: int

    def __str__(self) -> str:
        return f"{self.streams} x ({self.prompt_tokens:,} in, {self.reply_tokens} out)"

    @property
    def pool_tokens(self) -> int:
        """The size of a KV pool that just holds this load."""
        return self.streams * (self.prompt_tokens + self.reply_tokens) + _EXTRA_POOL_TOKENS


# Each pair is the usual load, and then ten times as much.
_LOADS = {
    "streams": [
        Load(streams=16, prompt_tokens=256, reply_tokens=128),
        Load(streams=160, prompt_tokens=256, reply_tokens=128),
    ],
    "prompt": [
        Load(streams=1, prompt_tokens=2000, reply_tokens=1),
        Load(streams=1, prompt_tokens=20_000, reply_tokens=1),
    ],
}


async def measure(folder: Path, flags: list[str], load: Load) -> tuple[float, int]:
    """Returns the seconds that a fresh server takes for the load, and its PSS afterwards."""
    sizes = ["--kv-cache-tokens", str(load.pool_tokens), "--max-num-seqs", str(load.streams)]
    async with running(kvrelay_server("kvrelay", folder, [*sizes, *flags])) as started:
        await started.warm_up()
        send = started.target.send
        began_s = time.perf_counter()
        requests = [send(load.prompt_tokens, load.reply_tokens) for _ in range(load.streams)]
        await asyncio.gather(*requests)
        return time.perf_counter() - began_s, started.pss_bytes()


def _print_row(label: str, cells: list[str]) -> None:
    print(f"{label:<28}" + "".join(f"{cell:>12}" for cell in cells), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    command.add_model_flags(parser)
    parser.add_argument("--mode", choices=list(command.MODES), default="disaggregated")
    parser.add_argument("--only", choices=list(_LOADS), help="(default both)")
    parser.set_defaults(shape=[("max_position_embeddings", "32768")])
    args = parser.parse_args()
    flags = [*command.MODES[args.mode], *command.engine_flags(args)]
    workers = 1 if args.mode == "colocated" else 2
    with command.model_folder(args) as folder:
        model = describe_model(folder)
        ceilings = measure_ceilings()

        def measure_row(load: Load) -> list[float]:
            took_s, pss_bytes = uvloop.run(measure(folder, flags, load))
            limit_s = least_s(model, ceilings, load.streams, load.prompt_tokens, load.reply_tokens)
            pss_gb = pss_bytes / 1e9
            kv_gb = workers * kv_bytes(model, load.pool_tokens) / 1e9
            row = [took_s, limit_s, pss_gb, kv_gb, pss_gb - kv_gb]
            _print_row(str(load), [f"{value:.2f}" for value in row])
            return row

        print(f"{command.model_name(args)}, {args.mode}. Ceilings: {ceilings}")
        _print_row("", _HEADINGS)
        for name in [args.only] if args.only else _LOADS:
            small_row, large_row = map(measure_row, _LOADS[name])
            columns = zip(small_row, large_row, strict=True)
            _print_row("  growth", [f"{large / small:.2f}x" for small, large in columns])


if __name__ == "__main__":
    command.run(main)
