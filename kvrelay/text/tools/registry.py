"""Lists the formats under vLLM's names for --tool-call-parser, and picks a model's own."""

from kvrelay.text.tools import deepseek, glm, json_formats, kimi, pythonic

FORMATS = {
    "hermes": json_formats.HERMES,
    "kimi_k2": kimi.FORMAT,
    "glm45": glm.FORMAT,
    "glm47": glm.FORMAT,
    "deepseek_v3": deepseek.FORMAT,
    "deepseek_v31": deepseek.FORMAT,
    "llama3_json": json_formats.LLAMA3,
    "llama4_json": json_formats.LLAMA3,
    "llama4_pythonic": pythonic.FORMAT,
    "pythonic": pythonic.FORMAT,
}
_BY_MODEL_TYPE = {
    "kimi_k2": "kimi_k2",
    "glm4_moe": "glm45",
    "deepseek_v3": "deepseek_v3",
    "llama4": "llama4_pythonic",
    "llama4_text": "llama4_pythonic",
}


def pick_format(model_type: str, template: str) -> str:
    """Returns a key of FORMATS, or "" if none fits.

    The chat template counts first, because a fine-tuned model keeps its base's model_type.
    """
    if "tools" not in template:  # The template has no place for tools, so it has no format.
        return ""
    if kimi.FORMAT.opener in template:
        return "kimi_k2"
    if deepseek.FORMAT.opener in template:
        return "deepseek_v3"
    if "<arg_key>" in template:
        return "glm47" if "</arg_key><arg_value>" in template else "glm45"
    if json_formats.HERMES.opener in template:
        is_qwen3_coder = "<function=" in template  # It writes XML between the same tags.
        return "" if is_qwen3_coder else "hermes"
    writes_json_parameters = '"parameters": ' in template.replace("\\", "")
    if writes_json_parameters and pythonic.FORMAT.opener not in template:
        return "llama3_json" if "ipython" in template else ""
    return _BY_MODEL_TYPE.get(model_type, "")
