"""Says in a few lines how a checkpoint differs from its config, however many tensors do."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from kvrelay.models.loader.scheme import Scheme

MISSING = "is missing"
UNEXPECTED = "is in the checkpoint, but not in the model"
NOT_ZERO = f"{UNEXPECTED}, and is not zero"
UNTIED = "differs from the embedding, although tie_word_embeddings is true"

_NUMBER_IN_NAME = re.compile(r"(?<=\.)\d+(?=\.)")
_LAYER = re.compile(r"\.layers\.(\d+)\.")
_MAX_LISTED_RANGES = 6
# The last part of a tensor's name gives away which methods may have written it.
_METHODS_BY_SUFFIX = {
    "qweight": ("awq", "gptq"),
    "weight_packed": ("compressed-tensors",),
    "weight_scale_inv": ("fp8",),
    "weight_scale_2": ("modelopt",),
    "weight_scale": ("compressed-tensors", "fp8", "modelopt", "mxfp4"),
    "absmax": ("bitsandbytes",),
    "SCB": ("bitsandbytes",),
}
_QUANTIZATION_SUFFIXES = (*_METHODS_BY_SUFFIX, "qzeros", "scales", "weight_zero_point")


class Mismatch(NamedTuple):
    tensor: str
    problem: str  # the rest of a sentence that begins with the tensor's name


def summarize(mismatches: Iterable[Mismatch]) -> list[str]:
    """Returns one line for the tensors that share a problem and differ only in their numbers."""
    groups: dict[Mismatch, list[str]] = defaultdict(list)
    for tensor, problem in mismatches:
        groups[Mismatch(_NUMBER_IN_NAME.sub("*", tensor), problem)].append(tensor)
    # Unexpected tensors come last, because they are often only a result of another mismatch.
    patterns = sorted(groups, key=lambda pattern: pattern.problem == UNEXPECTED)
    return [_describe_group(pattern, groups[pattern]) for pattern in patterns]


def diagnose(
    mismatches: Collection[Mismatch], tensor_names: Iterable[str], scheme: Scheme | None
) -> str:
    """Returns the likely cause and the fix. `tensor_names` are all that the checkpoint has."""
    problems = {mismatch.problem for mismatch in mismatches}
    if problems == {UNTIED}:
        return """To use it, pass --hf-overrides '{"tie_word_embeddings": false}'."""
    if any(mismatch.tensor.endswith(".pre_quant_scale") for mismatch in mismatches):
        return (
            "A pre_quant_scale multiplies a matrix's inputs, which is not implemented. Use a "
            "checkpoint that was calibrated without AWQ or SmoothQuant."
        )
    cause = _wrong_method(tensor_names, scheme) or _wrong_bits_or_groups(mismatches, scheme)
    if cause:
        files = "config.json and hf_quant_config.json" if "modelopt" in cause else "config.json"
        return f"{cause} Use the {files} that came with the weights."
    if problems <= {UNEXPECTED, NOT_ZERO}:
        return (
            "Without these tensors the output may be wrong. Use the config.json that came with "
            "the weights. If the tensors are leftovers, save the model again without them."
        )
    return "Download the model again, or use the config.json that came with these weights."


def _wrong_method(tensor_names: Iterable[str], scheme: Scheme | None) -> str | None:
    suffixes = {name.rpartition(".")[2] for name in tensor_names}
    suffix = next((known for known in _METHODS_BY_SUFFIX if known in suffixes), None)
    if suffix is None:
        return None
    methods = _METHODS_BY_SUFFIX[suffix]
    if scheme and scheme.method in methods:
        return None
    claim = f"says {scheme.method}" if scheme else "is absent"
    return (
        f"The tensors are quantized with {' or '.join(methods)} ({suffix}), but "
        f"quantization_config {claim}."
    )


def _wrong_bits_or_groups(mismatches: Collection[Mismatch], scheme: Scheme | None) -> str | None:
    if not (scheme and scheme.rules):
        return None
    misshapen = [tensor for tensor, problem in mismatches if problem not in (MISSING, UNEXPECTED)]
    if not misshapen or not all(name.endswith(_QUANTIZATION_SUFFIXES) for name in misshapen):
        return None
    rule = scheme.rule_for(f"{misshapen[0].rpartition('.')[0]}.weight") or scheme.rules[0]
    group_size = rule.inputs or -1  # as configs write it
    return (
        f"quantization_config says {scheme.method} with {rule.codec.bits} bits and a group "
        f"size of {group_size}, and the tensors disagree."
    )


def _describe_group(pattern: Mismatch, names: list[str]) -> str:
    if len(names) == 1:
        return f"{names[0]} {pattern.problem}"
    layers = {int(match[1]) for match in map(_LAYER.search, names) if match}
    extent = f"{len(names):,} tensors"
    if layers:
        noun = "layers" if len(layers) > 1 else "layer"
        extent += f" in {noun} {_format_ranges(layers)}"
    return f"{pattern.tensor} {pattern.problem} ({extent})"


def _format_ranges(numbers: Collection[int]) -> str:
    """Returns text such as "0-3, 7"."""
    firsts = sorted(number for number in numbers if number - 1 not in numbers)
    lasts = sorted(number for number in numbers if number + 1 not in numbers)
    ranges = [
        str(first) if first == last else f"{first}-{last}"
        for first, last in zip(firsts, lasts, strict=True)
    ]
    if len(ranges) > _MAX_LISTED_RANGES:
        ranges[_MAX_LISTED_RANGES:] = ["..."]
    return ", ".join(ranges)
