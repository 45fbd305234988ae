"""Lists the formats under vLLM's names for --tool-call-parser, and picks a model's own."""

from kvrelay.text import harmony
from kvrelay.text.tools import (
    deepseek,
    gemma,
    glm,
    json_formats,
    kimi,
    mistral,
    pythonic,
    xml_formats,
)

FORMATS = {
    "hermes": json_formats.HERMES,
    "qwen3_json": json_formats.HERMES,
    "qwen3_coder": xml_formats.QWEN,
    "qwen3_xml": xml_formats.QWEN,
    "kimi_k2": kimi.FORMAT,
    "glm45": glm.FORMAT,
    "glm47": glm.FORMAT,
    "deepseek_v3": deepseek.FORMAT,
    "deepseek_v31": deepseek.FORMAT,
    "deepseek_v32": xml_formats.DEEPSEEK_V32,
    "llama3_json": json_formats.LLAMA3,
    "llama4_json": pythonic.FORMAT,
    "llama4_pythonic": pythonic.FORMAT,
    "pythonic": pythonic.FORMAT,
    "openai": harmony.TOOL_FORMAT,
    "gemma4": gemma.GEMMA4,
    "functiongemma": gemma.FUNCTION_GEMMA,
    "minimax_m2": xml_formats.MINIMAX,
    "mistral": mistral.FORMAT,
    "phi4_mini_json": json_formats.PHI4_MINI,
}
# A template that has all of a format's strings is taken to write it. The first that fits counts.
_SIGNS = {
    "kimi_k2": (kimi.FORMAT.opener,),
    "deepseek_v32": (xml_formats.DSML, "function_calls"),
    "deepseek_v3": (deepseek.FORMAT.opener,),
    "openai": harmony.TEMPLATE_SIGNS,
    "gemma4": (gemma.GEMMA4.opener,),
    "functiongemma": (gemma.FUNCTION_GEMMA.opener,),
    "minimax_m2": (xml_formats.MINIMAX.opener,),
    "mistral": (mistral.FORMAT.opener,),
    "glm47": ("</arg_key><arg_value>",),
    "glm45": ("<arg_key>",),
    "qwen3_coder": (xml_formats.QWEN.opener, "<function="),
    "hermes": (json_formats.HERMES.opener,),
}
_BY_MODEL_TYPE = {
    "kimi_k2": "kimi_k2",
    "glm4_moe": "glm45",
    "deepseek_v3": "deepseek_v3",
    "llama4": "llama4_pythonic",
    "llama4_text": "llama4_pythonic",
}


def format_shown_by(template: str) -> str:
    """Returns the key of the format whose markers a chat template has, or "" if there is none."""
    for name, signs in _SIGNS.items():
        if all(sign in template for sign in signs):
            return name
    return ""


def pick_format(model_type: str, template: str) -> str:
    """Returns a key of FORMATS, or "" if none fits.

    The chat template counts first, because a fine-tuned model keeps its base's model_type.
    """
    if "tools" not in template:  # The template has no place for tools, so it has no format.
        return ""
    if name := format_shown_by(template):
        return name
    if json_formats.PHI4_MINI.opener in template or "<|/tool|>" in template:
        return "phi4_mini_json"
    writes_json_parameters = '"parameters": ' in template.replace("\\", "")
    if writes_json_parameters and pythonic.FORMAT.opener in template:
        return "llama4_json"
    if writes_json_parameters:
        return "llama3_json" if "ipython" in template else ""
    return _BY_MODEL_TYPE.get(model_type, "")
