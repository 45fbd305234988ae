"""Times a long prompt's first token when it is computed, and when its KV is in each tier.

Two prompts take turns on a worker whose pool holds only one, so each evicts the other. `/cluster`
must confirm where each request's pages came from, and each reply must equal the computed one in
every bit of its logprobs.
"""

import argparse
import io
import os
import random
import shlex
import statistics
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks import command
from benchmarks.arithmetic import kv_bytes
from benchmarks.tier_counts import GIB, by_tier, describe, wait_for_writes
from kvrelay.bench.workloads import TOKEN_IDS
from kvrelay.errors import StartError
from kvrelay.graph.cache_specs import PAGE_TOKENS
from kvrelay.models.registry import describe_model
from support.front import Front, Reply, eventually
from support.processes import Services
from support.shapes import SHAPES, save_shape

_REPLY_TOKENS = 4
_SPARE_PAGES = 4  # A pool has these beside one prompt, so as many of the other's may stay in it.
_WARM_UP_TOKENS = 32
_TIER_PROMPTS = 3  # A tier has room for this many.
_DIRECTORY_DELAY_S = 1  # Routers learn of a worker's pages through Redis, in batches.
_LOG_TAIL_CHARS = 6000
_COMPUTED = "computed"
_CACHED_FILES = "disk, in the page cache"
_COLD_FILES = "disk, not in the page cache"
_TARGET_SPEEDUPS = {"host": 10, _CACHED_FILES: 5, _COLD_FILES: 5}


@dataclass(frozen=True)
class Sample:
    first_token_s: float
    hit_pages: Counter[str]
    storage_bytes: int  # that the worker read from a device, and not from the page cache


class Experiment:
    """Starts the clusters one after another, and keeps the samples of each case."""

    def __init__(
        self, model: Path, disk_folder: Path, flags: list[str], prompt_tokens: int, samples: int
    ) -> None:
        self.samples: dict[str, list[Sample]] = defaultdict(list)
        self._model = model
        self._disk_folder = disk_folder
        self._flags = flags
        self._sample_count = samples
        self._prompts = [random.choices(TOKEN_IDS, k=prompt_tokens) for _ in range(2)]
        self._computed_replies: dict[int, Reply] = {}
        self._pool_tokens = prompt_tokens + _SPARE_PAGES * PAGE_TOKENS
        tier_gib = kv_bytes(describe_model(model), _TIER_PROMPTS * prompt_tokens) / GIB
        self._host_flags = [f"--kv-offloading-size={tier_gib}"]
        self._disk_flags = [f"--kv-disk-cache={disk_folder}", f"--kv-disk-cache-size={tier_gib}"]

    def computed_pool_and_host(self) -> None:
        """This also fills the disk's folder, from which the later workers start."""
        with self._colocated_worker(*self._host_flags, *self._disk_flags) as front:
            for turn in range(2):
                self._sample(front, _COMPUTED, tier=None, turn=turn)
            for _ in range(self._sample_count):
                self._sample(front, "pool", tier="pool", turn=1)
            for turn in range(self._sample_count):
                self._sample(front, "host", tier="host", turn=turn)

    def disk_after_a_restart(self, *, is_cold: bool) -> None:
        with self._colocated_worker(*self._disk_flags) as front:
            for turn in range(self._sample_count):
                if is_cold:
                    drop_from_page_cache(self._disk_folder)
                else:
                    read_into_page_cache(self._disk_folder)
                case = _COLD_FILES if is_cold else _CACHED_FILES
                self._sample(front, case, tier="disk", turn=turn)

    def peer(self) -> None:
        """A prefill worker with no tier takes each prompt from a decode worker that holds both."""
        with Services() as services:
            decode = self._command("decode", 2 * self._pool_tokens)
            services.start_workers([*decode, *self._disk_flags])
            front = services.start_front("--disaggregate=always", "--audit-fraction=0")
            eventually(lambda: front.ready("decode"))
            self._warm_up(front)
            for prompt in self._prompts:  # These come from the disk, which saves computing them.
                front.generate(prompt, max_tokens=1)
            services.start_workers(self._command("prefill", self._pool_tokens))
            eventually(lambda: front.ready("prefill"))
            self._warm_up(front)
            for turn in range(self._sample_count):
                time.sleep(_DIRECTORY_DELAY_S)
                self._sample(front, "peer", tier="peer", turn=turn, role="prefill")

    def _command(self, role: str, pool_tokens: int, *flags: str) -> list[str]:
        max_model_len = len(self._prompts[0]) + _REPLY_TOKENS
        sizes = [f"--kv-cache-tokens={pool_tokens}", f"--max-model-len={max_model_len}"]
        return [role, str(self._model), "--load-format=dummy", *sizes, *flags, *self._flags]

    @contextmanager
    def _colocated_worker(self, *flags: str) -> Iterator[Front]:
        with Services() as services:
            services.start_workers(
                self._command("decode", self._pool_tokens, "--colocated", *flags)
            )
            front = services.start_front("--audit-fraction=0")
            eventually(lambda: front.ready("decode"))
            self._warm_up(front)
            yield front

    def _warm_up(self, front: Front) -> None:
        front.generate(random.choices(TOKEN_IDS, k=_WARM_UP_TOKENS), max_tokens=_REPLY_TOKENS)

    def _sample(
        self, front: Front, case: str, *, tier: str | None, turn: int, role: str = "decode"
    ) -> None:
        """Sends one of the prompts, whose pages the worker of that role must find in the tier."""
        index = turn % len(self._prompts)
        prompt = self._prompts[index]
        before = front.worker(role)
        process = psutil.Process(before["pid"])
        read_before = process.io_counters().read_bytes

        sent_s = time.perf_counter()
        stream = front.client.generate(
            prompt, max_tokens=_REPLY_TOKENS, temperature=0, logprobs=3, ignore_eos=True
        )
        responses = [next(stream)]
        while not responses[-1].token_ids:
            responses.append(next(stream))
        first_token_s = time.perf_counter() - sent_s
        reply = Reply.of([*responses, *stream])

        storage_bytes = process.io_counters().read_bytes - read_before
        wait_for_writes(front.url)
        after = front.worker(role)
        hit_pages = by_tier([after], "hits") - by_tier([before], "hits")
        computed = after["prompt_tokens_computed"] - before["prompt_tokens_computed"]
        if tier is None:
            is_as_named = computed == len(prompt)
        else:
            other_pages = hit_pages.total() - hit_pages[tier]
            is_from_tier = hit_pages[tier] > 0 and other_pages <= _SPARE_PAGES
            is_as_named = is_from_tier and computed <= PAGE_TOKENS
        if not is_as_named:
            raise StartError(
                f"{case}: the worker computed {computed:,} of {len(prompt):,} tokens, and found "
                f"these pages: {describe(hit_pages)}."
            )
        if reply != self._computed_replies.setdefault(index, reply):
            raise StartError(f"{case}: the reply differs from the computed one.")
        command.say(f"{case}: {first_token_s:.3f} s")
        self.samples[case].append(Sample(first_token_s, hit_pages, storage_bytes))


def read_into_page_cache(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        path.read_bytes()


def drop_from_page_cache(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())  # Linux drops only the pages that it has written out.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextmanager
def _logs_only_on_failure() -> Iterator[None]:
    """A service's output is printed when it is stopped, and would bury the figures."""
    logs = io.StringIO()
    try:
        with redirect_stdout(logs):
            yield
    except Exception:
        command.say(f"The services' output ends:\n{logs.getvalue()[-_LOG_TAIL_CHARS:]}")
        raise


def _print_samples(samples: dict[str, list[Sample]], targets: dict[str, int]) -> None:
    def print_row(label: str, cells: list[str], remark: str) -> None:
        print(f"{label:<28}" + "".join(f"{cell:>10}" for cell in cells) + f"  {remark}")

    # The quicker of the two is the harder to beat.
    computed_s = min(sample.first_token_s for sample in samples[_COMPUTED])
    headings = ["median, s", "first, s", "most, s", "sooner", "read, MB"]
    print_row("the KV is from", headings, "pages found by the last request")
    verdicts = []
    for case, taken in samples.items():
        times_s = [sample.first_token_s for sample in taken]
        median_s = statistics.median_low(times_s)
        read_mb = statistics.median(sample.storage_bytes for sample in taken) / 1e6
        cells = [f"{time_s:.3f}" for time_s in (median_s, times_s[0], max(times_s))]
        cells += [f"{computed_s / median_s:.1f}x", f"{read_mb:.0f}"]
        print_row(case, cells, describe(taken[-1].hit_pages))
        if target := targets.get(case):
            verb = "meets" if computed_s / median_s >= target else "MISSES"
            verdicts.append(f"{case}: {verb} the target of {target} times sooner.")
    print(*verdicts, "Every reply was equal to the computed one.", sep="\n")
    if all(sample.storage_bytes for sample in samples[_CACHED_FILES]):
        print("The disk tier reads pages of this size by direct I/O, past the page cache.")
    if not any(sample.storage_bytes for sample in samples[_COLD_FILES]):
        print("No bytes came from a device. If the temporary folder is in memory, set TMPDIR.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=SHAPES, default="qwen3-0.6b", metavar="SHAPE")
    parser.add_argument("--prompt-tokens", type=command.positive_int, default=4096)
    parser.add_argument("--samples", type=command.positive_int, default=5, help="of each tier")
    parser.add_argument("--flags", type=shlex.split, default=[], help="more flags for workers")
    parser.add_argument("--quick", action="store_true", help="only check that it works")
    args = parser.parse_args()
    changes = {"num_hidden_layers": 1} if args.quick else {}

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kvrelay-tiers-")))
        model = save_shape(folder / "model", args.model, **changes)
        command.copy_any_tokenizer(model)
        size_mb = kv_bytes(describe_model(model), args.prompt_tokens) / 1e6
        name = f"{args.model}, cut to one layer" if args.quick else args.model
        print(
            f"{name}, with dummy weights. The prompt has {args.prompt_tokens:,} tokens, and "
            f"{size_mb:.0f} MB of KV.",
            flush=True,
        )
        samples = 2 if args.quick else args.samples
        experiment = Experiment(model, folder / "pages", args.flags, args.prompt_tokens, samples)
        with _logs_only_on_failure():
            experiment.computed_pool_and_host()
            experiment.disk_after_a_restart(is_cold=False)
            experiment.disk_after_a_restart(is_cold=True)
            experiment.peer()
    _print_samples(experiment.samples, targets={} if args.quick else _TARGET_SPEEDUPS)


if __name__ == "__main__":
    command.run(main)
