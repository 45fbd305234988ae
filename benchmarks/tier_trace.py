"""Replays a Mooncake trace on pools that hold a tenth of its working set, with and without tiers.

The prompt tokens that the workers compute are compared with those that an unbounded cache would
leave to compute. That figure comes from the trace alone.
"""

import argparse
import json
import tempfile
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import uvloop
from pydantic import PositiveFloat

from benchmarks import command
from benchmarks.arithmetic import kv_bytes
from benchmarks.servers import Server, kvrelay_server, running
from benchmarks.tier_counts import GIB, by_tier, computed_tokens, describe, read_cluster
from kvrelay.bench.replay import prompt_of, replay, scaled
from kvrelay.bench.traces import BLOCK_TOKENS, Arrival, read_trace
from kvrelay.bench.workloads import Timing, percentile
from kvrelay.errors import StartError
from kvrelay.graph.cache_specs import PAGE_TOKENS
from kvrelay.models.registry import describe_model

LENGTH_SCALE = PAGE_TOKENS / BLOCK_TOKENS  # A block of the trace becomes one page.
_POOL_SHARE = 0.1
_TIER_SHARE = 1.25  # This leaves room for the replies' pages, and for a tier's own records.
_TARGET_EXCESS = 0.1
_QUICK_REQUESTS = 600
_CASES = ("none", "host", "disk")
# The model is so small that one core keeps up with the trace's prompts. It has about as much KV for
# each FLOP as Qwen3-0.6B.
_SHAPE = {
    "num_hidden_layers": 4,
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "max_position_embeddings": 8192,
}


@dataclass(frozen=True)
class Unbounded:
    """What a cache that never forgets makes of some prompts, in tokens."""

    prompt_tokens: int
    computed_tokens: int
    working_set_tokens: int  # in distinct whole pages

    @property
    def reusable_tokens(self) -> int:
        return self.prompt_tokens - self.computed_tokens

    def excess(self, computed: int) -> float:
        return computed / self.computed_tokens - 1


def unbounded_cache(prompts: Iterable[Sequence[int]]) -> Unbounded:
    """Walks the prompts, in order, through a tree of pages."""
    pages: dict[tuple[int, ...], int] = {}  # from a parent's number and 16 tokens to a number
    prompt_tokens = 0
    reused_tokens = 0
    for prompt in prompts:
        prompt_tokens += len(prompt)
        parent = -1
        for end in range(PAGE_TOKENS, len(prompt) + 1, PAGE_TOKENS):
            page = (parent, *prompt[end - PAGE_TOKENS : end])
            # The last token is always computed, since its logits are needed, and its page with it.
            if page in pages and end < len(prompt):
                reused_tokens += PAGE_TOKENS
            parent = pages.setdefault(page, len(pages))
    return Unbounded(prompt_tokens, prompt_tokens - reused_tokens, len(pages) * PAGE_TOKENS)


@dataclass(frozen=True)
class Run:
    computed_tokens: int
    first_tokens_s: list[float]
    hit_pages: Counter[str]  # on the prefill workers
    failures: Counter[str]
    latest_send_s: float


async def measure(server: Server, arrivals: Sequence[Arrival], time_scale: float) -> Run:
    async with running(server) as started:
        await started.warm_up()
        timings: list[Timing] = []

        async def complete(prompt: list[int], reply_tokens: int) -> Timing:
            timing = await started.target.complete(prompt, reply_tokens)
            timings.append(timing)
            return timing

        before = read_cluster(started.url)["workers"]
        figures, failed = await replay(complete, arrivals, LENGTH_SCALE, time_scale)
        if failed:
            raise StartError(f"{len(failed)} requests failed. The first: {failed[0]}")
        after = read_cluster(started.url)["workers"]
    return Run(
        computed_tokens=computed_tokens(after) - computed_tokens(before),
        first_tokens_s=[timing.first_token_s for timing in timings],
        hit_pages=by_tier((worker for worker in after if worker["role"] == "prefill"), "hits"),
        failures=by_tier(after, "failures"),
        latest_send_s=figures["latest_send_s"],
    )


def _tier_flags(case: str, size_gib: float, folder: str) -> list[str]:
    return {
        "none": [],
        "host": [f"--kv-offloading-size={size_gib}"],
        "disk": [f"--kv-disk-cache={folder}", f"--kv-disk-cache-size={size_gib}"],
    }[case]


def _print_row(label: str, cells: Sequence[str]) -> None:
    print(f"{label:<8}" + "".join(f"{cell:>16}" for cell in cells), flush=True)


def _print_runs(runs: dict[str, Run], unbounded: Unbounded) -> None:
    _print_row("", ["tokens", "more than", "of reusable,", *["first token"] * 3])
    _print_row("tier", ["computed", "unbounded", "recomputed", "p50, ms", "p90, ms", "p99, ms"])
    for case, run in runs.items():
        recomputed = run.computed_tokens - unbounded.computed_tokens
        cells = [
            f"{run.computed_tokens:,}",
            f"{unbounded.excess(run.computed_tokens):.1%}",
            f"{recomputed / unbounded.reusable_tokens:.1%}",
            *(f"{1000 * percentile(run.first_tokens_s, share):.0f}" for share in (50, 90, 99)),
        ]
        _print_row(case, cells)
    for case, run in runs.items():
        print(
            f"{case}: pages that prefill found: {describe(run.hit_pages)}. Failed copies: "
            f"{describe(run.failures)}. The client was at most {run.latest_send_s:.2f} s late."
        )
    for case, run in runs.items():
        is_within = unbounded.excess(run.computed_tokens) <= _TARGET_EXCESS
        if case != "none":
            print(f"{case}: {'within' if is_within else 'NOT within'} {_TARGET_EXCESS:.0%}.")
        elif is_within:
            print("These requests meet the target with no tier, so they show nothing about tiers.")


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    command.add_model_flags(parser)
    parser.add_argument("--tiers", nargs="+", choices=_CASES, default=_CASES, help="(default all)")
    parser.add_argument("--prefill-workers", type=command.positive_int, default=1)
    parser.add_argument(
        "--time-scale",
        type=command.validated(PositiveFloat),
        default=0.15,
        help="multiplies the trace's times (default %(default)s)",
    )
    parser.add_argument(
        "--quick", action="store_true", help=f"replay only the first {_QUICK_REQUESTS} requests"
    )
    parser.set_defaults(shape=[(key, json.dumps(value)) for key, value in _SHAPE.items()])
    return parser.parse_args()


def main() -> None:
    args = _parse_arguments()
    arrivals = read_trace(args.trace)[: _QUICK_REQUESTS if args.quick else None]
    unbounded = unbounded_cache(prompt_of(arrival, LENGTH_SCALE, "") for arrival in arrivals)
    if not unbounded.reusable_tokens:
        raise StartError(f"No two prompts of {args.trace} share a page. Give a Mooncake trace.")

    workers = args.prefill_workers + 1
    pool_pages = int(_POOL_SHARE * unbounded.working_set_tokens / workers / PAGE_TOKENS)
    pool_tokens = pool_pages * PAGE_TOKENS
    longest = max(scaled(each.input_tokens + each.output_tokens, LENGTH_SCALE) for each in arrivals)
    max_model_len = longest + PAGE_TOKENS
    if max_model_len > pool_tokens:
        raise StartError(
            f"A request of {longest:,} tokens does not fit in a pool of {pool_tokens:,}. Give a "
            "longer trace, or fewer --prefill-workers."
        )
    flags = [
        *command.MODES["disaggregated"],
        f"--prefill-workers={args.prefill_workers}",
        f"--kv-cache-tokens={pool_tokens}",
        f"--max-model-len={max_model_len}",
        *command.engine_flags(args),
    ]

    runs = {}
    with command.model_folder(args) as folder:
        working_set_bytes = kv_bytes(describe_model(folder), unbounded.working_set_tokens)
        tier_gib = round(_TIER_SHARE * working_set_bytes / GIB, 3)
        print(
            f"{command.model_name(args)}, with dummy weights.\n"
            f"{len(arrivals):,} requests at 1/{1 / LENGTH_SCALE:g} of their lengths, so that a "
            f"block of {BLOCK_TOKENS} tokens is a page, and at {args.time_scale:g} of their times."
            f"\nOf {unbounded.prompt_tokens:,} prompt tokens, an unbounded cache would compute "
            f"{unbounded.computed_tokens:,} and reuse {unbounded.reusable_tokens:,}.\n"
            f"The working set is {unbounded.working_set_tokens:,} tokens. The pools of {workers} "
            f"workers hold {pool_tokens:,} each, {_POOL_SHARE:.0%} of it together. A tier holds "
            f"{tier_gib} GiB, {_TIER_SHARE} times the working set.",
            flush=True,
        )
        for case in args.tiers:
            command.say(f"Replaying with tier: {case}")
            with tempfile.TemporaryDirectory(prefix="kvrelay-pages-") as disk_folder:
                tier_flags = _tier_flags(case, tier_gib, disk_folder)
                server = kvrelay_server(f"kvrelay, {case}", folder, [*flags, *tier_flags])
                runs[case] = uvloop.run(measure(server, arrivals, args.time_scale))
    _print_runs(runs, unbounded)


if __name__ == "__main__":
    command.run(main)
