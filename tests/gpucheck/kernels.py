"""Every kernel against the reference."""

import traceback

import torch
import triton
import triton.language as tl

from gpucheck.cases import CASES, ELEMENTWISE_CASES
from kvrelay.kernels.cuda.fp8 import from_fp8, to_fp8
from kvrelay.kernels.cuda.opening import open_device

OFFLOADED_CASES = ["dense matmul", "mixed matmul", "experts, stored differently"]


def passes(name, probe, device, offload_bytes=0):
    """Runs a probe and prints its error. An exception fails this probe, and hides no other."""
    try:
        error = probe.error(device, offload_bytes=offload_bytes)
    except Exception:
        error = float("inf")
        traceback.print_exc()
    is_right = error <= probe.tolerance(device)
    print(f"{name:48}error {error:.1e}{'' if is_right else '  WRONG'}")
    return is_right


def check_cases(gpu, dtype):
    device = open_device(dtype, gpu)
    failed = [name for name, probe in CASES.items() if not passes(name, probe, device)]
    for case in OFFLOADED_CASES:
        name = f"{case}, offloaded"
        if not passes(name, CASES[case], device, offload_bytes=1 << 30):
            failed.append(name)
    # The tolerance of 16 bits is too wide to tell the two forms of GELU apart.
    exact_device = open_device("float32", gpu)
    for case, probe in ELEMENTWISE_CASES.items():
        name = f"{case}, in float32"
        if not passes(name, probe, exact_device):
            failed.append(name)
    check_fp8(device)
    assert not failed, failed


@triton.jit
def _fp8_round_trip(codes, decoded, values, SIZE: tl.constexpr, NATIVE_FP8: tl.constexpr):
    """Converts to FP8 and back, in one program. All three tensors are [SIZE]."""
    index = tl.arange(0, SIZE)
    code = to_fp8(tl.load(values + index))
    tl.store(codes + index, code)
    tl.store(decoded + index, from_fp8(code, NATIVE_FP8))


def hard_fp8_values():
    """Returns every code's value, every tie between two codes, and the floats next to each."""
    levels = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = (levels[1:] + levels[:-1]) / 2
    too_large = torch.tensor([470, 1e9, torch.inf])
    exact = torch.cat([levels, ties, too_large])
    below = exact.nextafter(torch.tensor(0.0))
    above = exact.nextafter(torch.tensor(1e9))
    positive = torch.cat([exact, below, above, exact])  # The repeat makes a power of two.
    return torch.cat([positive, -positive])


def check_fp8(device):
    values = hard_fp8_values()
    expected = values.clamp(-448, 448).to(torch.float8_e4m3fn)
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
        assert torch.equal(codes.cpu(), expected.view(torch.uint8))
        assert torch.equal(decoded.cpu(), expected.half())
    print("fp8 codes are exact")
