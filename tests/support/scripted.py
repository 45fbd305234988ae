"""A tiny Llama whose weights make it reason and then call a tool, so that a real cluster can be
tested on what only large models write.

Its layers add nothing, so each token decides the next. Off the script, that is close to random.
"""

import json
import math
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
# An agent's three turns: one call, then two calls, and then the answer.
AGENT_REPLIES = [
    "<think>I need the weather.</think>\n\nOne moment."
    '<tool_call>\n{"name": "weather", "arguments": {"city": "Z\\u00fcrich"}}\n</tool_call>',
    "<think>Two more cities.</think>\n\n"
    '<tool_call>\n{"name": "weather", "arguments": {"city": "Bern"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "weather", "arguments": {"city": "Basel"}}\n</tool_call>',
    "<think>That is all.</think>\n\nIt is dry everywhere.",
]
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }} Answer in <tool_call> tags.{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %} {{ call.function.arguments.city }}{% endfor %}"
    "<|end|>{% endfor %}{% if add_generation_prompt %}<|assistant|>{{ prefix }}"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
# This writes everything that a chat may hold, so the prompt shows what a protocol has passed on.
_AGENT_TEMPLATE = (
    "{% if tools %}{{ tools | tojson }} Answer in <tool_call> tags.{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %} {{ call.function | tojson }}{% endfor %}"
    "<|end|>{% endfor %}"
    "{% set turns = messages | selectattr('role', 'equalto', 'assistant') | list | length %}"
    "{% if add_generation_prompt %}<|turn{{ [turns, last_turn] | min }}|>{% endif %}"
)
_SHORTEST_TOKEN_CHARS = 5
_SIZE_STEP = 32  # The vocabulary and the hidden state have one size, which is a multiple of this.
_CONFIG = {
    "model_type": "llama",
    "head_dim": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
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


def save_agent_model(folder, replies, max_model_len=4096):
    """Saves a model whose reply is `replies[k]` if the chat has k assistant's turns so far.

    The last reply is repeated from then on. Each is ASCII, with Hermes' markers for calls and
    <think> for reasoning. Its tokens are a few characters long, and pay no heed to the markers.
    """
    tokenizer = byte_tokenizer()
    steps = []
    for turn, reply in enumerate(replies):
        tokenizer.add_special_tokens([f"<|turn{turn}|>"])
        steps += pairwise([f"<|turn{turn}|>", *_add_unique_tokens(tokenizer, reply), "<|end|>"])
    template = f"{{% set last_turn = {len(replies) - 1} %}}{_AGENT_TEMPLATE}"
    settings = {"chat_template": template, "eos_token": "<|end|>"}
    return _save(folder, tokenizer, settings, _scripted_logits(tokenizer, steps), max_model_len)


def _add_unique_tokens(tokenizer, text):
    """Cuts a text into new tokens, because a token can have only one successor."""
    tokens = []
    while text:
        lengths = range(min(_SHORTEST_TOKEN_CHARS, len(text)), len(text) + 1)
        length = next((n for n in lengths if tokenizer.token_to_id(text[:n]) is None), None)
        # The text's end may be taken already, and then joins the token before it.
        token = tokens.pop() + text if length is None else text[:length]
        text = "" if length is None else text[length:]
        assert tokenizer.add_tokens([token]) == 1
        tokens.append(token)
    return tokens


def _save(folder, tokenizer, settings, logits, max_model_len=4096):
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    size = len(logits)
    sizes = {"vocab_size": size, "hidden_size": size, "max_position_embeddings": max_model_len}
    (folder / "config.json").write_text(json.dumps(_CONFIG | sizes))
    weights = _weights(logits)
    in_float32 = {name: weight.astype(np.float32) for name, weight in weights.items()}
    save_file(in_float32, folder / "model.safetensors")
    return folder


def _scripted_logits(tokenizer, steps):
    size = math.ceil(tokenizer.get_vocab_size() / _SIZE_STEP) * _SIZE_STEP
    logits = np.random.default_rng(0).normal(size=(size, size))  # [next token, last token]
    for closer in ('"', "}", "]", ",", "<|end|>"):
        logits[tokenizer.token_to_id(closer)] += 3  # Random JSON then comes to an end.
    for last, following in steps:
        logits[tokenizer.token_to_id(following), tokenizer.token_to_id(last)] = 40
    return logits


def _weights(logits):
    """Returns a one-hot embedding, a layer of zeros, and a head that looks `logits` up."""
    size = len(logits)
    weights = {"model.embed_tokens.weight": np.eye(size), "lm_head.weight": logits / size**0.5}
    shapes = {
        "self_attn.q_proj": (32, size),
        "self_attn.k_proj": (32, size),
        "self_attn.v_proj": (32, size),
        "self_attn.o_proj": (size, 32),
        "mlp.gate_proj": (16, size),
        "mlp.up_proj": (16, size),
        "mlp.down_proj": (size, 16),
    }
    for name, shape in shapes.items():
        weights[f"model.layers.0.{name}.weight"] = np.zeros(shape)
    for name in ("layers.0.input_layernorm", "layers.0.post_attention_layernorm", "norm"):
        weights[f"model.{name}.weight"] = np.ones(size)
    return weights
