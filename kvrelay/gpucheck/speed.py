"""Starts a Llama-3.1-8B shape as a worker would, and times it against this card's roofline."""

import math
import random
import statistics
import time
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from kvrelay.engine.batch import ScheduledBatch
from kvrelay.engine.request import Request, Sampling
from kvrelay.engine.runner.device import device_runner
from kvrelay.engine.stepping import new_scheduler, steps
from kvrelay.errors import StartError
from kvrelay.gpucheck.cublas import DenseMatmuls
from kvrelay.gpucheck.roofline import measure_roofline, median_seconds
from kvrelay.gpucheck.shapes import TINY_CONFIG, model_of_shape
from kvrelay.graph import ops
from kvrelay.graph.cache_specs import ITEM_BYTES, PAGE_TOKENS, page_bytes
from kvrelay.kernels.backend import Program, Settings
from kvrelay.kernels.cuda.device import GIB, Device
from kvrelay.kernels.cuda.opening import GpuSettings, open_triton
from kvrelay.models.loader.choice import open_weights

SHAPE = "llama-3.1-8b"
_FULL_MODEL_BYTES = 36 * GIB  # The weights, the KV and the activations need about this much.
_FEW_LAYERS = 8
# These targets are shares of the roofline, and hold for any card.
_ONE_STREAM_SHARE = 0.75
_MANY_STREAMS_SHARE = 0.65
_PROMPT_SHARE = 0.65
_MAX_COST_OF_EXACTNESS = 0.05
# These are for the whole model on an H100.
_H100_ONE_STREAM_MS = 6.5
_H100_PROMPT_MS = 100.0
_H100_TOKENS_PER_S = 5000.0


@dataclass(frozen=True)
class Workload:
    config_changes: Mapping[str, Any]
    streams: int
    context_tokens: int  # of each stream, when its decode steps begin
    reply_tokens: int  # of each of the many streams
    timed_steps: int  # the first decode steps that all streams share
    prompt_tokens: int  # of the timed prompt, and also the most in a step
    repeats: int
    roofline_side: int


@dataclass(frozen=True)
class Timings:
    workload: Workload
    one_stream_s: float  # a decode step
    many_streams_s: float  # a decode step
    prompt_s: float


_FULL = Workload(
    config_changes={},
    streams=64,
    context_tokens=1024,
    reply_tokens=512,
    timed_steps=48,
    prompt_tokens=4096,
    repeats=3,
    roofline_side=8192,
)
# Under the interpreter, the figures mean nothing. This only shows that the part runs.
_SMALL = Workload(
    config_changes=TINY_CONFIG,
    streams=2,
    context_tokens=8,
    reply_tokens=4,
    timed_steps=2,
    prompt_tokens=32,
    repeats=1,
    roofline_side=128,
)


@dataclass(frozen=True)
class _Streams:
    """What a run of concurrent requests measured."""

    step_s: float
    step_bytes: float  # that a decode step has to read
    tokens_per_s: float  # of the replies, over the whole run with its prompts


class _Engine:
    """kvrelay's scheduler, Triton back end and sampler, with dummy weights."""

    def __init__(self, gpu: int | None, dtype: str, workload: Workload) -> None:
        model = model_of_shape(SHAPE, **workload.config_changes)
        stream_tokens = workload.context_tokens + workload.reply_tokens + 2 * PAGE_TOKENS
        pool_tokens = workload.streams * stream_tokens + workload.prompt_tokens
        settings = Settings(
            dtype=dtype,
            kv_dtype=dtype,
            pages=(pool_tokens // PAGE_TOKENS,),
            max_positions=2 * workload.prompt_tokens,
            max_tokens=workload.prompt_tokens,
            threads=1,
        )
        self.program = Program(model.graph, model.layout, open_weights(model, dummy=True), settings)
        self.backend = open_triton(self.program, GpuSettings(gpu, workload.streams))
        self._runner = device_runner(self.backend)
        self._workload = workload
        self._vocabulary = model.config.vocab_size
        self._rng = random.Random(0)
        self._scheduler = new_scheduler(self._runner, self.program, max_sequences=workload.streams)

    def time_streams(self, count: int, reply_tokens: int) -> _Streams:
        workload = self._workload
        requests = self._random_requests(count, workload.context_tokens, reply_tokens)
        end_times_s: list[float] = []
        key_counts = []
        started_s = time.perf_counter()
        for batch in self._steps(requests):
            only_decodes = all(sequence.start >= workload.context_tokens for sequence in batch)
            if only_decodes and len(batch) == count and len(end_times_s) <= workload.timed_steps:
                end_times_s.append(time.perf_counter())
                key_counts.append(sum(sequence.end for sequence in batch))
        run_s = time.perf_counter() - started_s

        dtype = self.program.settings.dtype
        (group,) = self.program.layout.groups
        weight_bytes = _matrix_parameters(self.program.graph.nodes) * ITEM_BYTES[dtype]
        kv_bytes = statistics.mean(key_counts) / PAGE_TOKENS * page_bytes(group, dtype)
        return _Streams(
            step_s=(end_times_s[-1] - end_times_s[0]) / (len(end_times_s) - 1),
            step_bytes=weight_bytes + kv_bytes,
            tokens_per_s=count * reply_tokens / run_s,
        )

    def time_prompt(self) -> tuple[float, float]:
        """Returns the seconds that one prompt takes, and the FLOP that it needs."""
        tokens = self._workload.prompt_tokens
        repeats = self._workload.repeats
        # Each run has a prompt of its own, so that none is served from the prefix cache.
        requests = self._random_requests(repeats + 1, tokens, reply_tokens=1)
        device = self.backend.device
        prompt_s = median_seconds(device, lambda: list(self._steps([requests.pop()])), repeats)
        # The last layer's MLP and the head take only the sampled row, so they are not counted.
        graph = self.program.graph
        flop = 2 * tokens * _matrix_parameters(set(graph.nodes) - graph.sampled)
        for node in graph.nodes:
            if isinstance(node, ops.Attention):
                flop += 2 * tokens**2 * graph.widths[node]
        return prompt_s, flop

    def _steps(self, requests: Iterable[Request]) -> Iterator[ScheduledBatch]:
        for batch, outputs in steps(self._runner, self._scheduler, requests):
            if any(output.token is None for output in outputs.detailed):
                raise StartError("The logits are not numbers.")
            yield batch

    def _random_requests(self, count: int, prompt_tokens: int, reply_tokens: int) -> list[Request]:
        prompts = [
            self._rng.choices(range(self._vocabulary), k=prompt_tokens) for _ in range(count)
        ]
        return [
            Request(str(index), tuple(prompt), Sampling(reply_tokens))
            for index, prompt in enumerate(prompts)
        ]


def measure_speed(device: Device, *, small: bool) -> Generator[str, None, Timings]:
    """Yields the lines of the report. A missed target is shown, and is no failure."""
    workload = _workload_for(device, small=small)
    is_whole_model_on_h100 = workload is _FULL and "H100" in device.name
    roofline = measure_roofline(device, workload.roofline_side, workload.repeats)
    yield f"Roofline of {device.name}, in {device.dtype_name}: {roofline}"

    started_s = time.perf_counter()
    engine = _Engine(None if small else device.index, device.dtype_name, workload)
    backend = engine.backend
    yield (
        f"Start of a {SHAPE} shape with {len(engine.program.layout.places)} layer(s): "
        f"{time.perf_counter() - started_s:.0f} s, {len(backend.device.tuned_tiles)} tuned tiles, "
        f"{'exact' if backend.is_exact else 'not exact'}"
    )

    def target(goal: str, *, is_met: bool, needs_h100: bool = False) -> str:
        if small:
            return ""
        if needs_h100 and not is_whole_model_on_h100:
            return f" (on an H100, the whole model's target is {goal})"
        return f" (target {goal}: {'met' if is_met else 'MISSED'})"

    def milliseconds(took_s: float, goal_ms: float) -> str:
        verdict = target(f"{goal_ms:g} ms", is_met=took_s * 1e3 <= goal_ms, needs_h100=True)
        return f"{took_s * 1e3:.2f} ms{verdict}"

    def share(best_s: float, took_s: float, goal: float) -> str:
        verdict = target(f"{goal:.0%}", is_met=best_s / took_s >= goal)
        return f"{best_s / took_s:.0%} of the roofline{verdict}"

    one = engine.time_streams(1, reply_tokens=workload.timed_steps + 2)
    yield (
        f"One stream, a token: {milliseconds(one.step_s, _H100_ONE_STREAM_MS)}, "
        f"{share(one.step_bytes / roofline.bytes_per_s, one.step_s, _ONE_STREAM_SHARE)}"
    )
    many = engine.time_streams(workload.streams, workload.reply_tokens)
    yield (
        f"{workload.streams} streams, a step: {many.step_s * 1e3:.2f} ms, "
        f"{share(many.step_bytes / roofline.bytes_per_s, many.step_s, _MANY_STREAMS_SHARE)}"
    )
    is_fast = many.tokens_per_s >= _H100_TOKENS_PER_S
    yield (
        f"{workload.streams} streams, {workload.context_tokens:,} tokens in and "
        f"{workload.reply_tokens} out: {many.tokens_per_s:,.0f} tokens/s"
        f"{target(f'{_H100_TOKENS_PER_S:,.0f}', is_met=is_fast, needs_h100=True)}"
    )
    prompt_s, flop = engine.time_prompt()
    yield (
        f"A prompt of {workload.prompt_tokens:,}: {milliseconds(prompt_s, _H100_PROMPT_MS)}, "
        f"{share(flop / roofline.flop_per_s, prompt_s, _PROMPT_SHARE)}"
    )

    library = "torch" if small else "cuBLAS"
    matmuls = DenseMatmuls(engine.program, backend.device, workload.repeats)
    for name, step_s, rows, sampled_rows in [
        ("one stream", one.step_s, 1, 1),
        (f"{workload.streams} streams", many.step_s, workload.streams, workload.streams),
        ("the prompt", prompt_s, workload.prompt_tokens, 1),
    ]:
        ours_s, cublas_s = matmuls.seconds(rows=rows, sampled_rows=sampled_rows)
        cost = (ours_s - cublas_s) / step_s
        yield (
            f"Cost of exact matmuls, {name}: {ours_s * 1e3:.2f} ms against {library}'s "
            f"{cublas_s * 1e3:.2f}, or {cost:.1%} of the step"
            f"{target(f'{_MAX_COST_OF_EXACTNESS:.0%}', is_met=cost <= _MAX_COST_OF_EXACTNESS)}"
        )
    if not small and not backend.is_exact:
        raise StartError("The start's self-check did not find this model exact on this card.")
    return Timings(workload, one.step_s, many.step_s, prompt_s)


def _workload_for(device: Device, *, small: bool) -> Workload:
    if small:
        return _SMALL
    free_bytes, _ = device.free_and_total_bytes()
    if free_bytes >= _FULL_MODEL_BYTES:
        return _FULL
    return replace(_FULL, config_changes={"num_hidden_layers": _FEW_LAYERS})


def _matrix_parameters(nodes: Iterable[ops.Node]) -> int:
    return sum(math.prod(weight.shape) for node in nodes for weight in node.matrices)
