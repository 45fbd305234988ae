"""Tells what is wrong with a checkpoint in a few lines, however many tensors are at fault."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from kvrelay.models.loader.scheme import Scheme

MISSING = "is missing"
UNEXPECTED = "is in the checkpoint, but not in the model"
NOT_ZERO = f"{UNEXPECTED}, and is not zero"
UNTIED = "differs from the embedding, although tie_word_embeddings is true"
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
_LAYER = re.compile(r"\.layers\.(\d+)\.")
# The last part of a tensor's name, and the methods that store such a tensor.
_SIGNS = {
    "qweight": ("awq", "gptq"),
    "weight_packed": ("compressed-tensors",),
    "weight_scale_inv": ("fp8",),
    "weight_scale": ("compressed-tensors", "fp8", "modelopt"),
    "absmax": ("bitsandbytes",),
    "SCB": ("bitsandbytes",),
}
_SHAPED_BY_SCHEME = (*_SIGNS, "qzeros", "scales", "weight_zero_point")


class Mismatch(NamedTuple):
    tensor: str
    fault: str


def by_pattern(problems: Iterable[Mismatch]) -> list[str]:
    """A line for each fault of the tensors whose names differ only in their numbers."""
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for tensor, fault in problems:
        groups[_NUMBER.sub("*", tensor), fault].append(tensor)
    lines = []
    for (pattern, fault), names in sorted(groups.items(), key=lambda g: g[0][1] == UNEXPECTED):
        layers = {int(layer[1]) for name in names if (layer := _LAYER.search(name))}
        where = f" in layer{'s' * (len(layers) > 1)} {spell_runs(layers)}" if layers else ""
        several = f"{pattern} {fault} ({len(names):,} tensors{where})"
        lines.append(several if len(names) > 1 else f"{names[0]} {fault}")
    return lines


def spell_runs(numbers: Collection[int]) -> str:
    """0-3, 7"""
    starts = sorted(n for n in numbers if n - 1 not in numbers)
    stops = sorted(n for n in numbers if n + 1 not in numbers)
    runs = [f"{a}-{b}" if b > a else str(a) for a, b in zip(starts, stops, strict=True)]
    return ", ".join(runs[:6] + ["..."] * (len(runs) > 6))


def diagnosis(problems: Collection[Mismatch], names: Iterable[str], scheme: Scheme | None) -> str:
    """The likely cause, and the fix. `names` are all that the checkpoint has."""
    faults = {problem.fault for problem in problems}
    if faults == {UNTIED}:
        return """To use it, pass --hf-overrides '{"tie_word_embeddings": false}'."""
    parts = {name.rpartition(".")[2] for name in names}
    sign = next((sign for sign in _SIGNS if sign in parts), None)
    if sign and (scheme is None or scheme.method not in _SIGNS[sign]):
        said = f"says {scheme.method}" if scheme else "is absent"
        return (
            f"The tensors are quantized with {' or '.join(_SIGNS[sign])} ({sign}), but "
            f"quantization_config {said}. Use the config.json that came with the weights."
        )
    misshapen = [tensor for tensor, fault in problems if fault not in (MISSING, UNEXPECTED)]
    if (
        scheme
        and scheme.rules
        and misshapen
        and all(tensor.endswith(_SHAPED_BY_SCHEME) for tensor in misshapen)
    ):
        rule = scheme.rules[0]
        return (
            f"quantization_config says {scheme.method} with {rule.codec.bits} bits and a group "
            f"size of {rule.inputs or -1}, and the tensors disagree. "
            "Use the config.json that came with the weights."
        )
    if faults <= {UNEXPECTED, NOT_ZERO}:
        return (
            "Without these tensors the output may be wrong. Use the config.json that came with "
            "the weights. If the tensors are leftovers, save the model again without them."
        )
    return "Download the model again, or use the config.json that came with these weights."
