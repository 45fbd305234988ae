"""What a file in families/ declares, so that the rest of the package need know no family."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from kvrelay.graph.ops import Node
from kvrelay.models.config import ModelConfig
from kvrelay.models.shard import Shard


@dataclass(frozen=True, kw_only=True)
class Family:
    """Everything that is particular to one `model_type`."""

    architecture: str  # as in config.json's `architectures`
    build: Callable[[Any, Shard], Node]  # from an instance of `config` to the logits
    config: type[ModelConfig] = ModelConfig

    # Values for keys that config.json leaves out. They must be those of transformers' config
    # class, unless a wrong value would show in a tensor's shape. A key that is null does not get
    # this value, but its field's default.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    # Keys that the family does not read, each with the one value that describes what it does.
    fixed_keys: Mapping[str, Any] = field(default_factory=dict)
    # Keys that the family does not read, and that change nothing whatever their value.
    harmless_keys: tuple[str, ...] = ()
    # Whether activations outgrow float16, so that the model gives NaNs in it.
    overflows_float16: bool = False

    # Parts of the checkpoint's tensor names, each with what layers.py calls that part.
    tensor_renames: Mapping[str, str] = field(default_factory=dict)
    # Patterns for whole names of tensors that the checkpoint may have and the model does not use.
    skipped_tensors: tuple[str, ...] = ()
    # Whether a tensor that holds all of a layer's experts is stored as [expert, input, output].
    experts_are_transposed: bool = False
    # Whether the outputs of such a gate_up_proj alternate between gate and up.
    experts_are_interleaved: bool = False
    # Projections that --quantization leaves as they are.
    unquantized_modules: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Multimodal:
    """A `model_type` whose config has a text model in `text_config`. Only that model is served."""

    architecture: str
    # The families that it may hold, by text_config's model_type. The first is the default.
    text_families: Mapping[str, Family]
    # Keys beside text_config that concern only the other inputs.
    harmless_keys: tuple[str, ...] = ()
    # Whether the LM head is outside the text model, so that the outer tie_word_embeddings counts.
    owns_lm_head: bool = True
