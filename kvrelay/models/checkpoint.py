"""A model's safetensors files: checked from their headers, then read one tensor at a time."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError, safe_open

from kvrelay.errors import StartError
from kvrelay.kernels.ops import Weight
from kvrelay.models.files import shard_names
from kvrelay.models.registry import Model

if TYPE_CHECKING:
    from torch import Tensor

_FLOATS = ("BF16", "F16", "F32", "F64")
_PROBLEMS_SHOWN = 8


@dataclass(frozen=True)
class _Stored:
    shard: Path
    shape: tuple[int, ...]
    dtype: str


class Checkpoint:
    """Raises StartError unless the files hold exactly the tensors that the model needs."""

    def __init__(self, model: Model, progress: Callable[[float], None] = lambda _: None) -> None:
        self._stored = {
            name: stored
            for shard in shard_names(model.folder)
            for name, stored in _read_header(model.folder / shard).items()
        }
        self._needed = len(model.graph.weights)
        self._digests: dict[str, bytes] = {}
        self._progress = progress
        if problems := self._compare(model):
            shown = problems[:_PROBLEMS_SHOWN]
            if len(problems) > len(shown):
                shown.append(f"and {len(problems) - len(shown)} more")
            heading = f"The weights in {model.folder} do not match its config.json:"
            raise StartError("\n  ".join([heading, *shown]))

    def read(self, weight: Weight) -> "Tensor":
        import torch

        # Opened anew each time, so that the file's pages do not pile up in this process.
        with safe_open(self._stored[weight.name].shard, framework="pt") as shard:
            tensor: Tensor = shard.get_tensor(weight.name)
        self._digests[weight.name] = hashlib.sha256(tensor.view(torch.uint8).numpy().data).digest()
        self._progress(len(self._digests) / self._needed)
        return tensor

    def digest(self) -> str:
        """Identifies every byte read so far, however the files were sharded."""
        parts = (name.encode() + digest for name, digest in sorted(self._digests.items()))
        return hashlib.sha256(b"".join(parts)).hexdigest()[:32]

    def _compare(self, model: Model) -> list[str]:
        problems = []
        for weight in model.graph.weights:
            stored = self._stored.get(weight.name)
            if stored is None:
                problems.append(f"{weight.name} is missing")
            elif stored.shape != weight.shape:
                problems.append(
                    f"{weight.name} has shape {list(stored.shape)}, not {list(weight.shape)}"
                )
            elif stored.dtype not in _FLOATS:
                problems.append(
                    f"{weight.name} is stored as {stored.dtype}, which is not supported"
                )
        # An unused bias or layer means wrong text. A tied head and RoPE tables are mere copies.
        unused = self._stored.keys() - {weight.name for weight in model.graph.weights}
        return problems + [
            f"{name} is in the checkpoint, but not in the model"
            for name in sorted(unused)
            if name.startswith("model.") and ".rotary_emb." not in name
        ]


def _read_header(path: Path) -> dict[str, _Stored]:
    if not path.is_file():
        raise StartError(f"{path} is missing. Weights must be in safetensors files.")
    try:
        with safe_open(path, framework="numpy") as shard:
            slices = {name: shard.get_slice(name) for name in shard.keys()}  # noqa: SIM118
            return {
                name: _Stored(path, tuple(view.get_shape()), view.get_dtype())
                for name, view in slices.items()
            }
    except (SafetensorError, OSError) as error:
        raise StartError(f"{path} is damaged or incomplete: {error}. Download it again.") from None
