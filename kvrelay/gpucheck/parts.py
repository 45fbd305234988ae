"""The parts of `kvrelay doctor --gpu`."""

import pkgutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Part:
    """A function that is called as `function(device, small=..., **arguments)`.

    It returns what it found, or yields that line by line, and raises a StartError to fail.
    `small` asks for sizes that Triton's interpreter can bear.
    """

    function: str  # It is named and not imported, so that a missing package fails only its part.
    dtype: str = "bfloat16"  # The interpreter has no bfloat16, and takes float16 in its place.
    arguments: Mapping[str, object] = field(default_factory=dict)
    needs_gpu: bool = False  # whether the interpreter leaves it out, unless it is asked for
    is_timed: bool = False  # A timed part runs alone, after the others.

    def run(self, gpu: int | None) -> Iterator[str]:
        """Yields the lines of the part's report. A `gpu` of None stands for the interpreter."""
        from kvrelay.kernels.cuda.opening import open_device

        small = gpu is None
        dtype = "float16" if small and self.dtype == "bfloat16" else self.dtype
        function = pkgutil.resolve_name(self.function)
        found = function(open_device(dtype, gpu), small=small, **self.arguments)
        yield from [found] if isinstance(found, str) else found


_CHECK_ATTENTION = "kvrelay.gpucheck.kernels:check_attention"
_CHECK_MATMULS = "kvrelay.gpucheck.kernels:check_matmuls"
_CHECK_SHAPES = "kvrelay.gpucheck.shapes:check_shapes"


def _shapes(*names: str, needs_gpu: bool = True) -> Part:
    return Part(_CHECK_SHAPES, arguments={"names": names}, needs_gpu=needs_gpu)


def _layers(*cases: str) -> Part:
    return Part("kvrelay.gpucheck.layers:check_layers", arguments={"cases": cases})


# A part spends its time compiling, on one core, so long checks are cut into several parts. They
# start in this order, with the dtypes that few models use at the end.
PARTS = {
    "bf16-attention": Part(_CHECK_ATTENTION, "bfloat16", needs_gpu=True),
    "bf16-matmul": Part(_CHECK_MATMULS, "bfloat16", needs_gpu=True),
    "shapes-1": _shapes(
        "deepseek-v2-lite",
        "kimi-k2-thinking-int4",
        "llama-4-maverick-fp8",
        "qwen3-0.6b",
        needs_gpu=False,
    ),
    "shapes-2": _shapes("glm-4.7-fp8", "llama-3.1-8b", "llama-4-scout", "qwen3-next-80b-awq"),
    "shapes-3": _shapes("gpt-oss-120b", "gemma-4-26b-a4b", "gemma-4-31b-nvfp4"),
    "shapes-4": _shapes("deepseek-v3.2", "glm-5.2-fp8", "minimax-m2.7"),
    "exact-kv": _layers(
        "attention",
        "attention, window and norms",
        "attention, wide heads",
        "attention, fp8 KV",
        "attention, sinks",
        "attention, widest heads, normed values",
    ),
    "exact-latent": _layers("latent attention", "latent attention, full width, fp8 KV"),
    "exact-sparse": _layers("sparse attention", "sparse attention, full width, fp8 KV"),
    "exact-delta": _layers("delta net", "delta net, wide heads"),
    "exact-matmul": _layers(
        "dense matmul", "dense matmul, long rows", "float32 matmul", "rms norm", "nf4"
    ),
    "exact-quant": _layers(
        "w8a8 by group", "w8a8 by token", "int4, long rows", "nvfp4, long rows", "fp8 by row"
    ),
    "exact-experts": _layers("experts, softmax", "experts, w8a8"),
    "exact-engine": Part("kvrelay.gpucheck.engine:check_exactness"),
    "graphs": Part("kvrelay.gpucheck.engine:check_graphs"),
    "sampler": Part("kvrelay.gpucheck.sampler:check_sampler"),
    "fp16-attention": Part(_CHECK_ATTENTION, "float16"),
    "fp16-matmul": Part(_CHECK_MATMULS, "float16"),
    "fp32-attention": Part(_CHECK_ATTENTION, "float32", needs_gpu=True),
    "fp32-matmul": Part(_CHECK_MATMULS, "float32", needs_gpu=True),
    "speed": Part("kvrelay.gpucheck.speed:measure_speed", is_timed=True),
}
