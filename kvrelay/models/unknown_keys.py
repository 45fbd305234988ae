"""Decides about the keys of a config that nothing here reads.

Configs collect metadata from every tool that touches them, so no list of keys is ever complete.
An unknown key is refused if it could describe arithmetic, and is else named in a remark.
"""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from pydantic import AliasChoices, BaseModel

from kvrelay.errors import StartError
from kvrelay.models.config import OUTER_ROPE_KEYS, ModelConfig
from kvrelay.models.rope import RopeConfig

DTYPE_KEYS = ("dtype", "torch_dtype")
_QUANTIZATION_KEYS = ("quantization_config", "compression_config")
_ROPE_KEYS = ("rope_scaling", "rope_parameters")
# The first two split the frequencies among an image's axes, which are all alike for text. Neither
# transformers nor vLLM reads the others.
_HARMLESS_IN_ROPE = ("mrope_section", "mrope_interleaved", "attn_factor", "finetuned")


def _any_of(*groups: str) -> str:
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
# Older versions of transformers wrote these here. generation_config.json has the ones that count.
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
_HARMLESS = re.compile(
    _any_of(
        _BOOKKEEPING,
        _TRAINING,
        _HOW_TRANSFORMERS_RUNS_IT,
        _GENERATION,
        _PARTS_THAT_ARE_NOT_RUN,
        _IMPLIED_BY_TENSORS,
    )
)
# How the words begin with which other architectures and other servers change a model's numbers.
_ARITHMETIC_WORDS = r"""
    scal multipl factor m?rope rotary alibi position interleav window sliding chunk causal sink
    attn attention heads?\b kv qk .*norm eps softcap clip clamp act\b activation gate mlp residual
    expert moe rout layer embed logit quant spars encoder weights mup configuration\sfiles
    text\sconfig use\b enable\b apply\b
"""
_ARITHMETIC = re.compile(rf"\b({_any_of(_ARITHMETIC_WORDS)})")
# Keys of other architectures, each with the one value that changes nothing.
_NEUTRAL = {
    "is_causal": True,
    "use_rope": True,
    "position_embedding_type": "rope",
    "hidden_activation": "silu",
    "logit_scale": 1,
    "logits_scaling": 1,
    "embedding_multiplier": 1,
    "residual_multiplier": 1,
}


def keys_of(kind: type[BaseModel]) -> set[str]:
    """Those that it reads, under any of their names."""
    keys = set(kind.model_fields)
    for field in kind.model_fields.values():
        if isinstance(field.validation_alias, AliasChoices):
            keys.update(map(str, field.validation_alias.choices))
    return keys


def unread_keys(fields: Mapping[str, Any], known: Collection[str]) -> list[str]:
    """The others, but for those that are null, false, zero or empty, and so ask for nothing."""
    return [key for key, value in fields.items() if value and key not in known]


def describe_key(name: str, value: object) -> str:
    text = json.dumps(value)
    return f"{name} is {text if len(text) <= 60 else text[:57] + '...'}"


def check_keys(
    raw: dict[str, Any], text: dict[str, Any], kind: type[ModelConfig], fixed: Mapping[str, Any]
) -> tuple[str, ...]:
    """Raises StartError for the keys that must be refused. Returns remarks on the unknown ones.

    `text` is the part of `raw` that `kind` has read. `fixed` are keys that the family does not
    read, each with the value that it behaves as.
    """
    _check_rope(text)
    anywhere = {*DTYPE_KEYS, *_QUANTIZATION_KEYS}
    known = {*anywhere, *keys_of(kind), *_ROPE_KEYS, *OUTER_ROPE_KEYS, "max_window_layers"}
    if _has_no_window(text):
        known |= {"sliding_window", "use_sliding_window"}
    refused, metadata = _sort_unread(text, known, fixed)
    prefix = "" if text is raw else "text_config."
    faults = [describe_key(prefix + key, text[key]) for key in refused]
    overrides: dict[str, Any] = dict.fromkeys(refused)
    if text is not raw:
        # The output layer is the text model's, and so is the say on whether it is tied.
        copies = {key for key in raw if raw[key] == text.get(key)} | {"tie_word_embeddings"}
        outside, more_metadata = _sort_unread(raw, {"text_config", *anywhere, *copies}, {})
        metadata += more_metadata
        faults += [f"{describe_key(key, raw[key])}, outside text_config" for key in outside]
        overrides = ({"text_config": overrides} if refused else {}) | dict.fromkeys(outside)
    if faults:
        raise StartError(
            "these keys may change the model's output, and are not implemented for this "
            "architecture:\n" + "".join(f"  {fault}\n" for fault in faults) + "If they are "
            f"leftovers, remove them or pass --hf-overrides '{json.dumps(overrides)}'."
        )
    if not metadata:
        return ()
    return (f"These keys of config.json are taken to be metadata: {', '.join(metadata)}.",)


def _has_no_window(fields: Mapping[str, Any]) -> bool:
    window = fields.get("sliding_window")
    longest = fields.get("max_position_embeddings")
    spans_everything = isinstance(window, int) and isinstance(longest, int) and window >= longest
    return window is None or spans_everything or fields.get("use_sliding_window") is False


def _check_rope(fields: Mapping[str, Any]) -> None:
    for name in _ROPE_KEYS:
        if not isinstance(rope := fields.get(name), dict):
            continue
        unread = unread_keys(rope, {"type", *keys_of(RopeConfig), *_HARMLESS_IN_ROPE})
        if rope.get("extrapolation_factor") == 1:
            unread.remove("extrapolation_factor")
        if unread:
            described = "; ".join(describe_key(f"{name}.{key}", rope[key]) for key in unread)
            raise StartError(
                f"{described}. That is not implemented: all layers share one RoPE, which is "
                f"described by {', '.join(RopeConfig.model_fields)}. Correct {name} in the file, "
                "or replace it with --hf-overrides."
            )


def _sort_unread(
    fields: Mapping[str, Any], known: Collection[str], fixed: Mapping[str, Any]
) -> tuple[list[str], list[str]]:
    """The keys that must be refused, and those that are taken for metadata."""
    fixed = _NEUTRAL | dict(fixed)
    refused = [key for key, value in fixed.items() if fields.get(key) not in (None, value)]
    metadata = []
    for key in unread_keys(fields, {*known, *fixed}):
        if _HARMLESS.fullmatch(key):
            continue
        sounds_like_arithmetic = _ARITHMETIC.search(key.lower().replace("_", " "))
        if sounds_like_arithmetic or _is_numeric(fields[key]):
            refused.append(key)
        else:
            metadata.append(key)
    return refused, metadata


def _is_numeric(value: object) -> bool:
    if isinstance(value, list):
        return any(map(_is_numeric, value))
    return isinstance(value, int | float) and not isinstance(value, bool)
