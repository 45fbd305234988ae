"""The kernels' conversions to and from FP8 against torch's, on the values that are hardest."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.kernels.cuda.device import Device
from kvrelay.kernels.cuda.fp8 import from_fp8, to_fp8


@triton.jit
def _fp8_round_trip(codes, decoded, values, SIZE: tl.constexpr, NATIVE_FP8: tl.constexpr):
    """Converts to FP8 and back, in one program. All three tensors are [SIZE]."""
    index = tl.arange(0, SIZE)
    code = to_fp8(tl.load(values + index))
    tl.store(codes + index, code)
    tl.store(decoded + index, from_fp8(code, NATIVE_FP8))


def _hard_values() -> Tensor:
    """Returns every code's value, every tie between two codes, and the floats next to each."""
    levels = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = (levels[1:] + levels[:-1]) / 2
    too_large = torch.tensor([470, 1e9, torch.inf])
    exact = torch.cat([levels, ties, too_large])
    below = exact.nextafter(torch.tensor(0.0))
    above = exact.nextafter(torch.tensor(1e9))
    positive = torch.cat([exact, below, above, exact])  # The repeat makes a power of two.
    return torch.cat([positive, -positive])


def fp8_problems(device: Device) -> list[str]:
    """Returns a line for each conversion that does not give torch's result."""
    values = _hard_values()
    expected = values.clamp(-448, 448).to(torch.float8_e4m3fn)
    problems = []
    for native_fp8 in {False, device.has_fp8}:
        codes = device.empty(len(values), dtype=torch.uint8)
        decoded = device.empty(len(values), dtype=torch.half)
        device.launch(
            _fp8_round_trip,
            (1,),
            codes=codes,
            decoded=decoded,
            values=values.to(device.torch_device),
            SIZE=len(values),
            NATIVE_FP8=native_fp8,
        )
        method = "the GPU's FP8 type" if native_fp8 else "integers"
        if not torch.equal(codes.cpu(), expected.view(torch.uint8)):
            problems.append(f"fp8, with {method}: values are rounded to the wrong codes")
        elif not torch.equal(decoded.cpu(), expected.half()):
            problems.append(f"fp8, with {method}: codes are given the wrong values")
    return problems
