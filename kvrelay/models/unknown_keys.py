"""Decides what to do about the keys of config.json that the model's family does not read.

Configs collect metadata from every tool that touches them, so no list of keys is ever complete.
An unknown key is refused if it could change the model's output, and is else named in a remark.

The lists here hold for all families. A family accepts a further key by giving its config a field
of that name, or by listing the key in `Family.fixed_keys` or `Family.harmless_keys`.
"""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from pydantic import BaseModel

from kvrelay.errors import StartError
from kvrelay.models.config import OUTER_ROPE_KEYS, ROPE_SECTIONS, aliases_of
from kvrelay.models.family import Family, Multimodal
from kvrelay.models.rope import RopeConfig

DTYPE_KEYS = ("dtype", "torch_dtype")
_KEYS_READ_AT_BOTH_LEVELS = (*DTYPE_KEYS, "quantization_config", "compression_config")
# The first two split the frequencies among an image's axes, which are all alike for text. Neither
# transformers nor vLLM reads the others.
_HARMLESS_ROPE_KEYS = ("mrope_section", "mrope_interleaved", "attn_factor", "finetuned")
_MAX_QUOTED_CHARACTERS = 60


def _any_of(*groups: str) -> str:
    """Returns one regular expression for those that the groups list, with spaces between them."""
    return "|".join(" ".join(groups).split())


_BOOKKEEPING = r"""
    _.* architectures auto_map model_type name_or_path (.*_)?version is_llama_config unsloth_.*
    transformers\.js_config for_llm_compressor tokenizer_.* .*_token_(id|ids|index)
    id2label label2id num_labels problem_type finetuning_task task_specific_params
    (model_)?max_(seq_|sequence_)?len(gth)? seq_length
"""
_TRAINING = """
    .*dropout.* .*_pdrop initializer_.* pretraining_tp seq_aux router_jitter_noise weight_decay
    global_step lora_(r|rank|alpha)
    (.*_)?(train|training|loss|lr|learning|epochs?|steps|seed|batch|warmup|grad|gradient)(_.*)?
"""
_HOW_TRANSFORMERS_RUNS_IT = """
    use_cache (attn|experts|cache)_implementation use_flash_attn use_flash_attention(_2)?
    return_dict(_in_generate)? output_(attentions|hidden_states|scores|router_logits|past)
    torchscript use_bfloat16 bf16 fp16 is_decoder chunk_size_feed_forward ep_size
"""
# Older versions of transformers wrote these in config.json. Only generation_config.json's count.
_GENERATION = """
    do_sample temperature top_k top_p typical_p (min|max)_length max_new_tokens early_stopping
    num_beams num_beam_groups num_return_sequences (diversity|repetition|length)_penalty prefix
    (encoder_)?no_repeat_ngram_size bad_words_ids (begin_)?suppress_tokens remove_invalid_values
    exponential_decay_length_penalty
"""
_PARTS_THAT_ARE_NOT_RUN = "(vision|image|video|audio|mm|mtp)_.*"
# These only announce tensors, and the tensors themselves are checked.
_IMPLIED_BY_TENSORS = """
    (qkv_)?bias qk_head_dim num_(local_)?experts n_(routed|shared)_experts
    (moe|shared_expert)_intermediate_size
"""
_HARMLESS_KEY = re.compile(
    _any_of(
        _BOOKKEEPING,
        _TRAINING,
        _HOW_TRANSFORMERS_RUNS_IT,
        _GENERATION,
        _PARTS_THAT_ARE_NOT_RUN,
        _IMPLIED_BY_TENSORS,
    )
)
# Other architectures and servers change a model's numbers with keys whose words begin like these.
_ARITHMETIC_PREFIXES = r"""
    scal multipl factor m?rope rotary alibi position interleav window sliding chunk causal sink
    attn attention heads?\b kv qk .*norm eps softcap clip clamp act\b activation gate mlp residual
    expert moe rout layer embed logit quant spars encoder weights mup configuration\sfiles
    text\sconfig use\b enable\b apply\b
"""
_ARITHMETIC_WORD = re.compile(rf"\b({_any_of(_ARITHMETIC_PREFIXES)})")
# Keys of other architectures, each with the one value that changes nothing.
_NEUTRAL_VALUES = {
    "is_causal": True,
    "use_rope": True,
    "position_embedding_type": "rope",
    "hidden_activation": "silu",
    "logit_scale": 1,
    "logits_scaling": 1,
    "embedding_multiplier": 1,
    "residual_multiplier": 1,
}


class _UnknownKeys(NamedTuple):
    refused: list[str]
    metadata: list[str]


def check_keys(
    hf_config: dict[str, Any],
    text_config: dict[str, Any],
    family: Family,
    multimodal: Multimodal | None,
) -> tuple[str, ...]:
    """Raises StartError for the keys that must be refused, and returns remarks on unknown ones.

    `text_config` is the part of `hf_config` that the family has read, which may be all of it.
    """
    _check_rope_keys(text_config)
    read_keys = keys_read_by(family.config)
    neutral = {key: value for key, value in _NEUTRAL_VALUES.items() if key not in read_keys}
    known = read_keys | _keys_of_any_family(text_config) | set(family.harmless_keys)
    refused, metadata = _classify(text_config, known, fixed={**neutral, **family.fixed_keys})

    prefix = "text_config." if multimodal else ""
    descriptions = [describe_key(prefix + key, text_config[key]) for key in refused]
    overrides: dict[str, Any] = dict.fromkeys(refused)
    if multimodal:
        outer_keys = _known_outer_keys(hf_config, text_config) | set(multimodal.harmless_keys)
        outer = _classify(hf_config, outer_keys, fixed=neutral)
        metadata += outer.metadata
        for key in outer.refused:
            advice = ". To apply it, put it inside" if key in known else ""
            descriptions.append(f"{describe_key(key, hf_config[key])}, outside text_config{advice}")
        overrides = {"text_config": overrides} if refused else {}
        overrides |= dict.fromkeys(outer.refused)

    if descriptions:
        listing = "".join(f"  {description}\n" for description in descriptions)
        raise StartError(
            "these keys may change the model's output, and are not implemented for this "
            f"architecture:\n{listing}"
            f"If they are leftovers, remove them or pass --hf-overrides '{json.dumps(overrides)}'."
        )
    if not metadata:
        return ()
    return (f"These keys of config.json are taken to be metadata: {', '.join(metadata)}.",)


def keys_read_by(config_class: type[BaseModel]) -> set[str]:
    keys = set(config_class.model_fields)
    for field in config_class.model_fields.values():
        keys.update(aliases_of(field))
    return keys


def unknown_keys(fields: Mapping[str, Any], known: Collection[str]) -> list[str]:
    """Returns the keys that are not known. One that is null, false, 0 or empty asks for nothing."""
    return [key for key, value in fields.items() if value and key not in known]


def describe_key(name: str, value: object) -> str:
    text = json.dumps(value)
    if len(text) > _MAX_QUOTED_CHARACTERS:
        text = text[: _MAX_QUOTED_CHARACTERS - len("...")] + "..."
    return f"{name} is {text}"


def _keys_of_any_family(fields: Mapping[str, Any]) -> set[str]:
    """Returns the keys that are accepted although they are no field of the family's config."""
    # max_window_layers means nothing without a window, and a window is checked by its own keys.
    keys = {*_KEYS_READ_AT_BOTH_LEVELS, *ROPE_SECTIONS, *OUTER_ROPE_KEYS, "max_window_layers"}
    if _has_no_window(fields):
        keys |= {"sliding_window", "use_sliding_window"}
    return keys


def _known_outer_keys(hf_config: dict[str, Any], text_config: dict[str, Any]) -> set[str]:
    copies = {key for key, value in hf_config.items() if value == text_config.get(key)}
    return {"text_config", "tie_word_embeddings", *_KEYS_READ_AT_BOTH_LEVELS, *copies}


def _has_no_window(fields: Mapping[str, Any]) -> bool:
    window = fields.get("sliding_window")
    if window is None or fields.get("use_sliding_window") is False:
        return True
    positions = fields.get("max_position_embeddings")
    return isinstance(window, int) and isinstance(positions, int) and window >= positions


def _check_rope_keys(fields: Mapping[str, Any]) -> None:
    known = {"type", *keys_read_by(RopeConfig), *_HARMLESS_ROPE_KEYS}
    for name, section in fields.items():
        if not (name.endswith(ROPE_SECTIONS) and isinstance(section, dict)):
            continue
        unknown = unknown_keys(section, known)
        if section.get("extrapolation_factor") == 1:
            unknown.remove("extrapolation_factor")
        if unknown:
            described = "; ".join(describe_key(f"{name}.{key}", section[key]) for key in unknown)
            raise StartError(
                f"{described}. That is not implemented for this architecture, whose RoPE is "
                f"described by {', '.join(RopeConfig.model_fields)}. Correct {name} in the file, "
                "or replace it with --hf-overrides."
            )


def _classify(
    fields: Mapping[str, Any], known: Collection[str], fixed: Mapping[str, Any]
) -> _UnknownKeys:
    """Sorts the keys that are not `known`. A key in `fixed` may have only the value given there."""
    refused = [key for key, value in fixed.items() if fields.get(key) not in (None, value)]
    metadata = []
    for key in unknown_keys(fields, {*known, *fixed}):
        if _HARMLESS_KEY.fullmatch(key):
            continue
        sounds_like_arithmetic = _ARITHMETIC_WORD.search(key.lower().replace("_", " "))
        if sounds_like_arithmetic or _is_numeric(fields[key]):
            refused.append(key)
        else:
            metadata.append(key)
    return _UnknownKeys(refused, metadata)


def _is_numeric(value: object) -> bool:
    if isinstance(value, list):
        return any(map(_is_numeric, value))
    return isinstance(value, int | float) and not isinstance(value, bool)
