"""Every kernel against the reference."""

import traceback

import torch
import triton
import triton.language as tl

from gpucheck.cases import CASES
from kvrelay.kernels.cuda.fp8 import from_fp8, to_fp8
from kvrelay.kernels.cuda.opening import open_device

OFFLOADED = ["dense product", "mixed product", "experts, stored differently"]


def report(probes, device):
    """`probes` are (name, trial, options). Returns the names of those that fail."""
    failed = []
    for name, probe, options in probes:
        try:
            error = probe.error(device, **options)
        except Exception:
            error = float("inf")
            traceback.print_exc()
        good = error <= probe.tolerance(device)
        print(f"{name:48}error {error:.1e}{'' if good else '  WRONG'}")
        failed += [] if good else [name]
    return failed


def check_cases(gpu, dtype):
    device = open_device(dtype, gpu)
    probes = [(name, probe, {}) for name, probe in CASES.items()]
    probes += [
        (f"{name}, offloaded", CASES[name], {"offload_bytes": 1 << 30}) for name in OFFLOADED
    ]
    failed = report(probes, device)
    check_fp8(device)
    assert not failed, failed


@triton.jit
def _convert(codes, decoded, values, SIZE: tl.constexpr, NATIVE: tl.constexpr):
    at = tl.arange(0, SIZE)
    code = to_fp8(tl.load(values + at))
    tl.store(codes + at, code)
    tl.store(decoded + at, from_fp8(code, NATIVE))


def check_fp8(device):
    """Every code, every tie between two codes, and the floats next to each."""
    levels = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    values = torch.cat(
        [levels, (levels[1:] + levels[:-1]) / 2, torch.tensor([470, 1e9, torch.inf])]
    )
    values = torch.cat([values, *(values.nextafter(torch.tensor(to)) for to in (0.0, 1e9)), values])
    values = torch.cat([values, -values])
    expected = values.clamp(-448, 448).to(torch.float8_e4m3fn)
    for native in {False, device.has_fp8}:
        size = len(values)
        codes, decoded = device.empty(size, dtype=torch.uint8), device.empty(size, dtype=torch.half)
        device.launch(_convert, (1,), codes, decoded, values.to(device.where), size, native)
        assert torch.equal(codes.cpu(), expected.view(torch.uint8))
        assert torch.equal(decoded.cpu(), expected.half())
    print("fp8 codes are exact")
