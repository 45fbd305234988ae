"""vLLM's flags that have no counterpart here. None is dropped in silence."""

import argparse
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

_NO_ACCESS_LOG = "there is no access log"
_TEXT_ONLY = "only text is served"

# These flags change no reply. Each is accepted, with a notice that says what is done instead.
_NO_EFFECT_SWITCHES = {
    "--disable-log-requests": "that is the default",
    "--disable-uvicorn-access-log": _NO_ACCESS_LOG,
    "--disable-log-stats": "no statistics are logged",
    "--enable-chunked-prefill": "prompts are always chunked",
    "--no-enable-chunked-prefill": "prompts are always chunked, by --max-num-batched-tokens",
    "--disable-custom-all-reduce": "there is no custom all-reduce",
    "--enable-prompt-tokens-details": "usage always has them",
    "--language-model-only": _TEXT_ONLY,
}
_NO_EFFECT_WITH_VALUE = {
    "--max-seq-len-to-capture": "CUDA graphs serve every length",
    "--swap-space": "a preempted request is computed again",
    "--block-size": "a page holds 16 tokens",
    "--uvicorn-log-level": _NO_ACCESS_LOG,
    "--max-log-len": "prompts are not logged",
    "--limit-mm-per-prompt": _TEXT_ONLY,
    "--compilation-config": "nothing is compiled by torch",
    "--seed": "a request without a seed of its own gets a random one",
}


@dataclass(frozen=True)
class _Refusal:
    advice: str
    harmless_value: str | None = None  # It asks for what is done anyway, and so is accepted.
    aliases: tuple[str, ...] = ()


# Going on without these would serve something other than what the user asked for.
_REFUSED = {
    "--pipeline-parallel-size": _Refusal(
        "use --tensor-parallel-size", harmless_value="1", aliases=("-pp",)
    ),
    "--tokenizer-mode": _Refusal("the model's tokenizer.json is used", harmless_value="auto"),
    "--tokenizer": _Refusal("put the tokenizer's files in the model's folder"),
    "--rope-scaling": _Refusal("set rope_scaling with --hf-overrides"),
    "--kv-transfer-config": _Refusal("use --prefill-workers, or `kvrelay prefill` and `decode`"),
    "--uds": _Refusal("use --host and --port"),
    "--ssl-ciphers": _Refusal("end TLS at a proxy to choose them"),
    "--response-role": _Refusal("a reply's role is assistant", harmless_value="assistant"),
    "--trust-request-chat-template": _Refusal("use --chat-template"),
    "--middleware": _Refusal("put a proxy in front"),
    "--tool-parser-plugin": _Refusal("use one of --tool-call-parser's formats"),
    "--exclude-tools-when-tool-choice-none": _Refusal("leave the tools out of such requests"),
    "--enable-lora": _Refusal("merge the adapter into the weights"),
    "--lora-modules": _Refusal("merge the adapter into the weights"),
}


class _NoEffect(argparse.Action):
    def __init__(self, *, reason: str, notices: dict[str, str], **settings: Any) -> None:
        super().__init__(**settings)
        self._reason = reason
        self._notices = notices

    def __call__(self, parser: Any, args: Any, value: Any, option_string: Any = None) -> None:
        flag = self.option_strings[0]
        self._notices[flag] = f"{flag} has no effect here: {self._reason}."


class _Refused(argparse.Action):
    def __call__(self, parser: Any, args: Any, value: Any, option_string: Any = None) -> None:
        refusal = _REFUSED[self.option_strings[0]]
        is_harmless = value is not None and value == refusal.harmless_value
        if not is_harmless:
            raise argparse.ArgumentError(self, f"is not supported: {refusal.advice}")


def add_vllm_flags(parser: argparse.ArgumentParser, notices: dict[str, str]) -> None:
    """Adds them as hidden flags. Each one that is given and has no effect goes into `notices`."""

    def add_hidden(*names: str, **settings: Any) -> None:
        # If the command has a flag of its own by this name, that flag keeps its meaning.
        with suppress(argparse.ArgumentError):
            parser.add_argument(
                *names, default=argparse.SUPPRESS, help=argparse.SUPPRESS, **settings
            )

    for flag, reason in _NO_EFFECT_SWITCHES.items():
        add_hidden(flag, nargs=0, action=_NoEffect, reason=reason, notices=notices)
    for flag, reason in _NO_EFFECT_WITH_VALUE.items():
        add_hidden(flag, action=_NoEffect, reason=reason, notices=notices)
    for flag, refusal in _REFUSED.items():
        add_hidden(flag, *refusal.aliases, nargs="?", action=_Refused)
