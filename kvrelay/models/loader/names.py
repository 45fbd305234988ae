"""The other names under which checkpoints keep a text model's tensors."""

import re
from collections.abc import Iterator, Mapping

from kvrelay.models.loader.tensors import Tensor, add_tensor

FLOATS = ("BF16", "F16", "F32", "F64")
_FUSED = re.compile(r"(.*\.experts)\.(gate_up|down)_proj(?:\.weight)?")


def text_name(name: str) -> str:
    """A multimodal checkpoint puts the text model under a prefix."""
    return name.removeprefix("language_model.").replace("model.language_model.", "model.")


def with_text_names(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    renamed: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        add_tensor(renamed, text_name(name), tensor)
    return renamed


def unfused(name: str, tensor: Tensor, inputs_first: bool) -> Iterator[tuple[str, Tensor]]:
    """If the tensor holds all of a layer's experts: each of their matrices, as [output, input]."""
    match = _FUSED.fullmatch(name)
    if not match or len(tensor.shape) != 3 or tensor.dtype not in FLOATS:
        return
    (experts, outputs, inputs), item = tensor.shape, tensor.item_bytes
    strides = (inputs * item, item)
    if inputs_first:
        outputs, inputs, strides = inputs, outputs, (item, inputs * item)
    parts = match[2].split("_")
    shape = (outputs // len(parts), inputs)
    for expert in range(experts):
        for index, part in enumerate(parts):
            offset = (
                tensor.offset + expert * outputs * inputs * item + index * shape[0] * strides[0]
            )
            view = Tensor(tensor.path, offset, shape, tensor.dtype, strides)
            yield f"{match[1]}.{expert}.{part}_proj.weight", view


def with_experts_apart(tensors: Mapping[str, Tensor], inputs_first: bool) -> dict[str, Tensor]:
    apart: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        for part in list(unfused(name, tensor, inputs_first)) or [(name, tensor)]:
            add_tensor(apart, *part)
    return apart
