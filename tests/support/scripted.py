"""A tiny Llama whose weights make it reason and then call a tool, so that a real cluster can be
tested on what only large models write.

Its layers add nothing, so each token decides the next. Off the script, that is close to random.
"""

import json
from itertools import pairwise

import numpy as np
from safetensors.numpy import save_file

from support.tiny import byte_tokenizer

THOUGHT = "I need the weather."
REMARK = "One moment."
ARGUMENTS = '{"city": "Zürich"}'
SCRIPT = [
    "<|assistant|>",
    *("<think>", "I need", " the weather.", "</think>", "\n\n", REMARK),
    *("<tool_call>", '{"name": "wea', 'ther", "arguments": {"city"', ': "Zürich"}}'),
    *("</tool_call>", "<|end|>"),
]
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }} Answer in <tool_call> tags.{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %} {{ call.function.arguments.city }}{% endfor %}"
    "<|end|>{% endfor %}{% if add_generation_prompt %}<|assistant|>{{ prefix }}"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
_SIZE = 288  # of the vocabulary and of the hidden state
_CONFIG = {
    "model_type": "llama",
    "vocab_size": _SIZE,
    "hidden_size": _SIZE,
    "head_dim": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 4096,
}


def save_scripted_model(folder):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(["<|assistant|>", "<tool_call>", "</tool_call>"])
    tokenizer.add_tokens([token for token in SCRIPT if tokenizer.token_to_id(token) is None])
    settings = {"chat_template": TEMPLATE, "eos_token": "<|end|>"}
    return _save(folder, tokenizer, settings, _scripted_logits(tokenizer, pairwise(SCRIPT)))


def save_harmony_model(folder):
    """Saves a model that reasons and calls a tool in Harmony. It has no chat template.

    A token has only one successor, so <|message|> is spelled inside longer tokens. A grammar
    forces the real marker, after which the reply is close to random.
    """
    tokenizer = byte_tokenizer()
    markers = ["<|channel|>", "<|message|>", "<|constrain|>", "<|call|>", "<|return|>"]
    tokenizer.add_special_tokens(markers)
    first = ["<|channel|>", f"analysis<|message|>{THOUGHT}", "<|end|>", "<|start|>"]
    second = ["assistant to=functions.weather", "<|constrain|>", f"json<|message|>{ARGUMENTS}"]
    script = ["t", *first, *second, "<|call|>"]  # The prompt ends with "assistant".
    tokenizer.add_tokens([token for token in script if tokenizer.token_to_id(token) is None])
    # These settings are wrong on purpose: <|end|> must not end a reply, and <|call|> must.
    return _save(
        folder, tokenizer, {"eos_token": "<|end|>"}, _scripted_logits(tokenizer, pairwise(script))
    )


def _save(folder, tokenizer, settings, logits):
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps(_CONFIG))
    weights = _weights(logits)
    in_float32 = {name: weight.astype(np.float32) for name, weight in weights.items()}
    save_file(in_float32, folder / "model.safetensors")
    return folder


def _scripted_logits(tokenizer, steps):
    logits = np.random.default_rng(0).normal(size=(_SIZE, _SIZE))  # [next token, last token]
    for closer in ('"', "}", "]", ",", "<|end|>"):
        logits[tokenizer.token_to_id(closer)] += 3  # Random JSON then comes to an end.
    for last, following in steps:
        logits[tokenizer.token_to_id(following), tokenizer.token_to_id(last)] = 40
    return logits


def _weights(logits):
    """Returns a one-hot embedding, a layer of zeros, and a head that looks `logits` up."""
    weights = {"model.embed_tokens.weight": np.eye(_SIZE), "lm_head.weight": logits / _SIZE**0.5}
    shapes = {
        "self_attn.q_proj": (32, _SIZE),
        "self_attn.k_proj": (32, _SIZE),
        "self_attn.v_proj": (32, _SIZE),
        "self_attn.o_proj": (_SIZE, 32),
        "mlp.gate_proj": (16, _SIZE),
        "mlp.up_proj": (16, _SIZE),
        "mlp.down_proj": (_SIZE, 16),
    }
    for name, shape in shapes.items():
        weights[f"model.layers.0.{name}.weight"] = np.zeros(shape)
    for name in ("layers.0.input_layernorm", "layers.0.post_attention_layernorm", "norm"):
        weights[f"model.{name}.weight"] = np.ones(_SIZE)
    return weights
