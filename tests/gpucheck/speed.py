"""A Llama-3.1-8B shape against the roofline of this same run, and against transformers."""

import gc
import math
import random
import statistics
import time
from dataclasses import dataclass

import torch

from gpucheck.shapes import SMALL, shaped
from kvrelay.engine.request import Request, Sampling
from kvrelay.engine.runner.device_runner import DeviceRunner
from kvrelay.graph import ops
from kvrelay.graph.cache_specs import PAGE_TOKENS, page_bytes
from kvrelay.graph.graph import matrices_of
from kvrelay.kernels.backend import Program, Settings
from kvrelay.kernels.cuda.opening import GpuSettings, open_triton
from kvrelay.models.loader.choice import open_weights
from support.shapes import SHAPES
from support.stepping import steps

SHAPE = "llama-3.1-8b"


@dataclass(frozen=True)
class Sizes:
    dtype: str
    changes: dict
    batch: int
    context: int
    prompt: int
    steps: int
    repeats: int
    side: int  # of the roofline's matrices


FULL = Sizes("bfloat16", {}, batch=64, context=1024, prompt=4096, steps=48, repeats=3, side=8192)
TINY = Sizes("float16", SMALL, batch=3, context=8, prompt=32, steps=2, repeats=1, side=128)


def seconds(device, work, repeats):
    """The median, after one run that is not counted."""
    times = []
    for _ in range(repeats + 1):
        device.mark()()
        started_s = time.perf_counter()
        work()
        device.mark()()
        times.append(time.perf_counter() - started_s)
    return statistics.median(times[1:])


def roofline(device, sizes):
    """Bytes a second, read and written both, and FLOP a second."""
    a, b, c = (device.empty(sizes.side, sizes.side).normal_() for _ in range(3))
    source, target = (device.zeros(16 * sizes.side**2, dtype=torch.uint8) for _ in range(2))
    copy_s = seconds(device, lambda: [target.copy_(source) for _ in range(20)], sizes.repeats)
    matmul_s = seconds(device, lambda: [torch.mm(a, b, out=c) for _ in range(20)], sizes.repeats)
    return 20 * 2 * source.nbytes / copy_s, 20 * 2 * sizes.side**3 / matmul_s


def requests(count, length, reply, vocabulary):
    rng = random.Random(0)
    prompts = [tuple(rng.choices(range(vocabulary), k=length)) for _ in range(count)]
    return [Request(str(i), prompt, Sampling(reply)) for i, prompt in enumerate(prompts)]


def time_decode(runner, program, batch, sizes, vocabulary):
    """Seconds a step, with the scheduler and the sampler, and how many keys a step reads."""
    reply = sizes.steps + 4 + batch * sizes.context // sizes.prompt
    asked, ends = requests(batch, sizes.context, reply, vocabulary), []
    for plan, outputs in steps(runner, program, asked, sizes.batch):
        assert all(output.token for output in outputs), "the logits are not numbers"
        if len(plan) == batch and all(len(chunk.tokens) == 1 for chunk in plan):
            ends.append((time.perf_counter(), sum(chunk.end for chunk in plan)))
    times, keys = zip(*ends[-sizes.steps - 1 :], strict=True)
    return (times[-1] - times[0]) / (len(times) - 1), statistics.mean(keys)


def matrix_sizes(nodes):
    return sum(math.prod(weight.shape) for node in nodes for weight in matrices_of(node))


def measure_own(gpu, sizes):
    model = shaped(SHAPE, **sizes.changes)
    graph, (group,), vocabulary = model.graph, model.layout.groups, model.config.vocab_size
    pages = (sizes.batch * (sizes.context + 2 * sizes.steps + 32) + sizes.prompt) // PAGE_TOKENS
    settings = Settings(sizes.dtype, sizes.dtype, (pages,), 2 * sizes.prompt, sizes.prompt, 1)
    program = Program(graph, model.layout, open_weights(model, dummy=True), settings)
    runner = DeviceRunner(open_triton(program, GpuSettings(gpu, sizes.batch)))
    device, times = runner.backend.device, {}
    bandwidth, rate = roofline(device, sizes)
    where = "Triton's interpreter" if gpu is None else torch.cuda.get_device_name(gpu)
    print(f"{where}, torch {torch.__version__}, {sizes.dtype}")
    print(f"roofline: copy {bandwidth / 1e9:,.0f} GB/s, matrix product {rate / 1e12:.3g} TFLOP/s")

    def show(name, took_s, share, of, target):
        times[name] = took_s
        verdict = (
            ""
            if gpu is None
            else f" (target {target:.0%}: {'met' if share >= target else 'MISSED'})"
        )
        print(f"{name}: {took_s * 1e3:.2f} ms, {share:.0%} of {of}{verdict}")

    for batch, target in ((1, 0.75), (sizes.batch, 0.65)):
        step_s, keys = time_decode(runner, program, batch, sizes, vocabulary)
        read = 2 * matrix_sizes(graph.nodes) + keys * page_bytes(group, sizes.dtype) / PAGE_TOKENS
        show(f"decode {batch}", step_s, read / step_s / bandwidth, "copy bandwidth", target)

    asked = requests(1, sizes.prompt, 1, vocabulary)
    prefill_s = seconds(device, lambda: list(steps(runner, program, asked, 1)), sizes.repeats)
    # Only what is computed: the last layer's output and the head take one row.
    work = 2 * sizes.prompt * matrix_sizes(set(graph.nodes) - graph.sampled)
    work += sum(
        2 * sizes.prompt**2 * graph.widths[n] for n in graph.nodes if isinstance(n, ops.Attention)
    )
    show(f"prefill {sizes.prompt}", prefill_s, work / prefill_s / rate, "the matrix rate", 0.65)
    return device, times


def measure_transformers(device, sizes):
    import transformers

    config = transformers.LlamaConfig(**SHAPES[SHAPE] | sizes.changes)
    with device.where:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=device.dtype).eval()

    def generate_s(batch, length, reply):
        ids = torch.randint(config.vocab_size, (batch, length), device=device.where)
        options = {"min_new_tokens": reply, "max_new_tokens": reply, "pad_token_id": 0}
        options |= {"attention_mask": torch.ones_like(ids), "do_sample": False}
        return seconds(device, lambda: model.generate(ids, **options), 1)

    for batch in (1, sizes.batch):
        short_s, long_s = (generate_s(batch, sizes.context, n) for n in (1, 1 + sizes.steps))
        yield f"decode {batch}", (long_s - short_s) / sizes.steps
    yield f"prefill {sizes.prompt}", generate_s(1, sizes.prompt, 1)


def measure(gpu):
    sizes = TINY if gpu is None else FULL
    device, times = measure_own(gpu, sizes)
    gc.collect()  # so that one copy of the model is on the card at a time
    for name, took_s in measure_transformers(device, sizes):
        print(f"transformers, {name}: {took_s * 1e3:.2f} ms, {took_s / times[name]:.2g} times ours")
