"""Times a Llama-3.1-8B shape against the roofline of the same run, and against transformers.

It is the `speed` part of `make gpu-check`.
"""

import gc
import math
import random
import statistics
import time
from dataclasses import dataclass

import torch

from kvrelay.engine.request import Request, Sampling
from kvrelay.engine.runner.device import device_runner
from kvrelay.gpucheck.shapes import TINY_CONFIG, model_of_shape
from kvrelay.graph import ops
from kvrelay.graph.cache_specs import ITEM_BYTES, PAGE_TOKENS, page_bytes
from kvrelay.kernels.backend import Program, Settings
from kvrelay.kernels.cuda.opening import GpuSettings, open_triton
from kvrelay.models.loader.choice import open_weights
from support.shapes import SHAPES
from support.stepping import steps

SHAPE = "llama-3.1-8b"
ROOFLINE_LAUNCHES = 20
# The targets are shares of the roofline.
SINGLE_DECODE_TARGET = 0.75
BATCH_DECODE_TARGET = 0.65
PREFILL_TARGET = 0.65


@dataclass(frozen=True)
class Workload:
    dtype: str
    config_changes: dict
    batch_size: int
    context_tokens: int  # of each sequence, when its decode steps begin
    prompt_tokens: int  # of the timed prefill, and also the most in a step
    decode_steps: int
    repeats: int
    roofline_side: int  # of the roofline's square matrices


FULL = Workload(
    dtype="bfloat16",
    config_changes={},
    batch_size=64,
    context_tokens=1024,
    prompt_tokens=4096,
    decode_steps=48,
    repeats=3,
    roofline_side=8192,
)
# Under the interpreter, the figures mean nothing. This only shows that the benchmark runs.
TINY = Workload(
    dtype="float16",
    config_changes=TINY_CONFIG,
    batch_size=3,
    context_tokens=8,
    prompt_tokens=32,
    decode_steps=2,
    repeats=1,
    roofline_side=128,
)


def median_seconds(device, work, repeats):
    """Times `work` to its end on the device, after one run that is not counted."""
    times_s = []
    for _ in range(repeats + 1):
        device.synchronize()
        started_s = time.perf_counter()
        work()
        device.synchronize()
        times_s.append(time.perf_counter() - started_s)
    return statistics.median(times_s[1:])


def copy_bytes_per_s(device, workload):
    """Returns the bandwidth of a copy. It counts the bytes read and the bytes written."""
    source = device.zeros(16 * workload.roofline_side**2, dtype=torch.uint8)
    target = torch.zeros_like(source)

    def copy():
        for _ in range(ROOFLINE_LAUNCHES):
            target.copy_(source)

    return ROOFLINE_LAUNCHES * 2 * source.nbytes / median_seconds(device, copy, workload.repeats)


def matmul_flop_per_s(device, workload):
    side = workload.roofline_side
    left, right, out = (device.empty(side, side).normal_() for _ in range(3))

    def multiply():
        for _ in range(ROOFLINE_LAUNCHES):
            torch.mm(left, right, out=out)

    return ROOFLINE_LAUNCHES * 2 * side**3 / median_seconds(device, multiply, workload.repeats)


def matrix_parameters(nodes):
    return sum(math.prod(weight.shape) for node in nodes for weight in node.matrices)


class Engine:
    """kvrelay's scheduler, Triton back end and sampler, with dummy weights."""

    def __init__(self, gpu, workload):
        model = model_of_shape(SHAPE, **workload.config_changes)
        sequence_tokens = workload.context_tokens + 2 * workload.decode_steps + 2 * PAGE_TOKENS
        pool_tokens = workload.batch_size * sequence_tokens + workload.prompt_tokens
        settings = Settings(
            dtype=workload.dtype,
            kv_dtype=workload.dtype,
            pages=(pool_tokens // PAGE_TOKENS,),
            max_positions=2 * workload.prompt_tokens,
            max_tokens=workload.prompt_tokens,
            threads=1,
        )
        self.workload = workload
        self.vocabulary = model.config.vocab_size
        self.program = Program(model.graph, model.layout, open_weights(model, dummy=True), settings)
        self.runner = device_runner(
            open_triton(self.program, GpuSettings(gpu, workload.batch_size))
        )
        self.device = self.runner.backend.device

    def time_decode(self, batch_size):
        """Returns the seconds that a decode step takes, and the bytes that it has to read."""
        workload = self.workload
        # The first sequences start to decode while the last ones are still being prefilled.
        prefill_steps = batch_size * workload.context_tokens // workload.prompt_tokens
        reply_tokens = workload.decode_steps + prefill_steps + 4
        requests = self._random_requests(batch_size, workload.context_tokens, reply_tokens)
        end_times_s = []
        key_counts = []
        for batch, outputs in steps(self.runner, self.program, requests, workload.batch_size):
            assert all(output.token for output in outputs), "the logits are not numbers"
            only_decodes = all(len(sequence.tokens) == 1 for sequence in batch)
            if only_decodes and len(batch) == batch_size:
                end_times_s.append(time.perf_counter())
                key_counts.append(sum(sequence.end for sequence in batch))
        timed = slice(-workload.decode_steps - 1, None)
        end_times_s = end_times_s[timed]
        step_s = (end_times_s[-1] - end_times_s[0]) / (len(end_times_s) - 1)

        (group,) = self.program.layout.groups
        weight_bytes = matrix_parameters(self.program.graph.nodes) * ITEM_BYTES[workload.dtype]
        pages = statistics.mean(key_counts[timed]) / PAGE_TOKENS
        return step_s, weight_bytes + pages * page_bytes(group, workload.dtype)

    def time_prefill(self):
        """Returns the seconds that one prompt takes, and the FLOP that it needs."""
        tokens = self.workload.prompt_tokens
        requests = self._random_requests(1, tokens, reply_tokens=1)
        prefill_s = median_seconds(
            self.device,
            lambda: list(steps(self.runner, self.program, requests, 1)),
            self.workload.repeats,
        )
        # The last layer's MLP and the head take only the sampled row, so they are not counted.
        graph = self.program.graph
        flop = 2 * tokens * matrix_parameters(set(graph.nodes) - graph.sampled)
        for node in graph.nodes:
            if isinstance(node, ops.Attention):
                flop += 2 * tokens**2 * graph.widths[node]
        return prefill_s, flop

    def _random_requests(self, count, prompt_tokens, reply_tokens):
        rng = random.Random(0)
        prompts = [rng.choices(range(self.vocabulary), k=prompt_tokens) for _ in range(count)]
        return [
            Request(str(index), tuple(prompt), Sampling(reply_tokens))
            for index, prompt in enumerate(prompts)
        ]


def measure_kvrelay(gpu, workload):
    """Prints each time beside the roofline. Returns the device, and the seconds by name."""
    engine = Engine(gpu, workload)
    bytes_per_s = copy_bytes_per_s(engine.device, workload)
    flop_per_s = matmul_flop_per_s(engine.device, workload)
    hardware = "Triton's interpreter" if gpu is None else torch.cuda.get_device_name(gpu)
    print(f"{hardware}, torch {torch.__version__}, {workload.dtype}")
    print(f"roofline: copy {bytes_per_s / 1e9:,.0f} GB/s, matmul {flop_per_s / 1e12:.3g} TFLOP/s")

    times_s = {}

    def report(name, took_s, *, roofline_s, limit, target):
        times_s[name] = took_s
        share = roofline_s / took_s
        line = f"{name}: {took_s * 1e3:.2f} ms, {share:.0%} of {limit}"
        if gpu is not None:
            line += f" (target {target:.0%}: {'met' if share >= target else 'MISSED'})"
        print(line)

    for batch_size, target in (1, SINGLE_DECODE_TARGET), (workload.batch_size, BATCH_DECODE_TARGET):
        step_s, read_bytes = engine.time_decode(batch_size)
        report(
            f"decode {batch_size}",
            step_s,
            roofline_s=read_bytes / bytes_per_s,
            limit="copy bandwidth",
            target=target,
        )
    prefill_s, flop = engine.time_prefill()
    report(
        f"prefill {workload.prompt_tokens}",
        prefill_s,
        roofline_s=flop / flop_per_s,
        limit="the matmul rate",
        target=PREFILL_TARGET,
    )
    return engine.device, times_s


def measure_transformers(device, workload):
    """Yields the name and the seconds of each of the same measurements."""
    import transformers  # If it is missing, kvrelay's own figures have still been printed.

    config = transformers.LlamaConfig(**SHAPES[SHAPE] | workload.config_changes)
    with device.torch_device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=device.dtype).eval()

    def time_generate(batch_size, prompt_tokens, reply_tokens):
        ids = torch.randint(
            config.vocab_size, (batch_size, prompt_tokens), device=device.torch_device
        )
        options = {
            "attention_mask": torch.ones_like(ids),
            "min_new_tokens": reply_tokens,
            "max_new_tokens": reply_tokens,
            "do_sample": False,
            "pad_token_id": 0,
        }
        return median_seconds(device, lambda: model.generate(ids, **options), repeats=1)

    for batch_size in (1, workload.batch_size):
        prefill_s = time_generate(batch_size, workload.context_tokens, reply_tokens=1)
        total_s = time_generate(batch_size, workload.context_tokens, 1 + workload.decode_steps)
        yield f"decode {batch_size}", (total_s - prefill_s) / workload.decode_steps
    prefill_s = time_generate(1, workload.prompt_tokens, reply_tokens=1)
    yield f"prefill {workload.prompt_tokens}", prefill_s


def measure(device, *, small):
    gpu = None if small else device.index
    workload = TINY if gpu is None else FULL
    device, our_times_s = measure_kvrelay(gpu, workload)
    gc.collect()  # Only one copy of the model should be on the GPU at a time.
    for name, took_s in measure_transformers(device, workload):
        ratio = took_s / our_times_s[name]
        yield f"transformers, {name}: {took_s * 1e3:.2f} ms, {ratio:.2g} times ours"
