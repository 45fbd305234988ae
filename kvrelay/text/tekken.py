"""Reads tekken.json, the only tokenizer that some of Mistral's repositories have."""

import base64
from pathlib import Path

from tokenizers import AddedToken, processors

from kvrelay.errors import StartError
from kvrelay.models.reading import read_json
from kvrelay.text.tiktoken_ranks import bpe_tokenizer

_FILE_NAME = "tekken.json"
_BOS = "<s>"
NAMED_TOKENS = {"bos_token": _BOS, "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
# Files up to version 7 may list no control tokens, and then have these.
_UNLISTED_CONTROL_TOKENS = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] "
    "[/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] "
    "[SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]"
).split()


def is_only_tokenizer(folder: Path) -> bool:
    return (folder / _FILE_NAME).exists() and not (folder / "tokenizer.json").exists()


def read_version(folder: Path) -> str:
    """Returns the version of the chat format, such as "v13", or "" if there is no tekken.json."""
    config = read_json(folder / _FILE_NAME, required=False).get("config")
    return str(config.get("version", "")) if isinstance(config, dict) else ""


def read_tokenizer(folder: Path) -> str:
    """Returns a tokenizer.json that gives the same ids. The control tokens have the lowest."""
    path = folder / _FILE_NAME
    content = read_json(path)
    try:
        config = content["config"]
        control_count = config["default_num_special_tokens"]
        listed = sorted(content.get("special_tokens") or [], key=lambda entry: entry["rank"])
        controls = [entry["token_str"] for entry in listed] or _UNLISTED_CONTROL_TOKENS.copy()
        controls += [f"<SPECIAL_{token_id}>" for token_id in range(len(controls), control_count)]
        # The file ranks more tokens than the model uses.
        used = content["vocab"][: config["default_vocab_size"] - control_count]
        ranks = {base64.b64decode(entry["token_bytes"]): entry["rank"] for entry in used}
        tokenizer = bpe_tokenizer(ranks, config["pattern"], leading_tokens=controls)
        bos_id = controls.index(_BOS)
    except Exception as error:  # For a bad pattern, the library raises nothing narrower.
        raise StartError(f"{path} is not a valid Tekken tokenizer: {error!r}.") from None
    tokenizer.add_tokens([AddedToken(text, special=True, normalized=False) for text in controls])
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{_BOS} $A", special_tokens=[(_BOS, bos_id)]
    )
    return str(tokenizer.to_str())
