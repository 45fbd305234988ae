"""Picks a chat template from templates/, for a model whose publisher ships none."""

from importlib import resources
from pathlib import Path

from tokenizers import Tokenizer

from kvrelay.text import harmony, reasoning, tekken
from kvrelay.text.tools import xml_formats

_TEKKEN_VERSIONS = {"v3": 3, "v7": 7, "v11": 11, "v13": 13}
# Parsers are picked from a template's text, so this line also picks the reasoning parser.
_MISTRAL_REASONS = "{# The model may reason between [THINK] and [/THINK]. #}"


def pick(model_type: str, tokenizer_folder: Path, tokenizer: Tokenizer) -> str:
    """Returns the template's text, or "" if the model's files call for none of them."""

    def has_tokens(*spellings: str) -> bool:
        return all(tokenizer.token_to_id(spelling) is not None for spelling in spellings)

    if model_type == "deepseek_v32" and has_tokens(xml_formats.DSML):
        return _read("deepseek_v32")
    if has_tokens(*harmony.MARKERS):
        return _read("harmony")
    if version := _TEKKEN_VERSIONS.get(tekken.read_version(tokenizer_folder)):
        reasons = _MISTRAL_REASONS if has_tokens(reasoning.MISTRAL.opener) else ""
        return f"{reasons}{{% set version = {version} %}}{_read('mistral')}"
    return ""


def _read(name: str) -> str:
    return (resources.files("kvrelay.text") / "templates" / f"{name}.jinja").read_text("utf-8")
