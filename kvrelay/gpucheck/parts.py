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
    arguments: Mapping[str, bool] = field(default_factory=dict)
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


_CHECK_KERNELS = "kvrelay.gpucheck.kernels:check_kernels"

PARTS = {
    "kernels-bf16": Part(_CHECK_KERNELS, "bfloat16", needs_gpu=True),
    "kernels-fp16": Part(_CHECK_KERNELS, "float16"),
    "kernels-fp32": Part(_CHECK_KERNELS, "float32", needs_gpu=True),
    "shapes": Part("kvrelay.gpucheck.shapes:check_shapes"),
}
