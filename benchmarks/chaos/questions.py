"""The chats that are asked in every protocol, and the model that answers them.

The model's weights are random, so every token depends on all of the KV before it. A bias makes it
end its reasoning, and grammars make it write calls and JSON.
"""

import random
import string
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from support.questions import Question
from support.tiny import save_model

MODEL_NAME = "chaos"  # Every release has this name too.

_CLOSER = "</think>"
_CLOSER_BIAS = 3.0  # The reasoning then has some tens of tokens.
_COPIES_OF_EACH_KIND = 3
_CHAT_TEMPLATE = "{{ tools | tojson if tools }}{{ messages[0].content }}<think>"
# These differ with what the workers have cached, and with their releases.
_VARYING_FIELDS = ("cached_tokens", "cache_read_input_tokens", "input_tokens", "model")


def save_reasoning_model(folder: Path) -> Path:
    save_model(folder, "qwen2-some-windows")
    tokenizer = _tokenizer(folder)
    tokenizer.add_tokens(["<think>", _CLOSER])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def text_flags(release: int) -> list[str]:
    """Returns a worker's flags. The prompt of an empty chat has `release` tokens."""
    template = (
        f"{{% if messages[0].content %}}{_CHAT_TEMPLATE}{{% else %}}{'x' * release}{{% endif %}}"
    )
    return [f"--chat-template={template}", "--tool-call-parser=hermes", "--reasoning-parser=qwen3"]


def make_questions(model: Path, rng: random.Random) -> list[Question]:
    digits = _object_with({"type": "string", "pattern": "^[0-9]{40,90}$"})
    any_text = _object_with({"type": "string", "maxLength": 40})
    kinds: list[dict[str, Any]] = [
        {},
        {"tool_schema": digits, "must_call": True},
        {"tool_schema": any_text, "must_call": True},
        {"reply_schema": any_text},
        {"reply_schema": digits, "stop": "77"},  # Each 7 is held back.
    ]
    closer_id = _tokenizer(model).token_to_id(_CLOSER)
    questions = []
    for kind in kinds * _COPIES_OF_EACH_KIND:
        content = "".join(rng.choices(string.ascii_letters, k=rng.randint(1, 400)))
        sampling = {
            "seed": rng.randrange(10_000),
            "temperature": 1.0,
            "frequency_penalty": 0.2,
            "logit_bias": {closer_id: _CLOSER_BIAS},
        }
        messages = [{"role": "user", "content": content}]
        questions.append(Question(messages, rng.randint(100, 250), sampling, **kind))
    return questions + [replace(question, n=3) for question in questions[: len(kinds)]]


def without_varying_fields(reply: Any) -> Any:
    if isinstance(reply, list):
        return [without_varying_fields(item) for item in reply]
    if not isinstance(reply, dict):
        return reply
    kept = reply.keys() - set(_VARYING_FIELDS)
    return {name: without_varying_fields(reply[name]) for name in sorted(kept)}


def _object_with(text_schema: dict[str, Any]) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": {"text": text_schema},
        "required": ["text"],
        "additionalProperties": False,
    }


def _tokenizer(model: Path) -> Tokenizer:
    return Tokenizer.from_file(str(model / "tokenizer.json"))
