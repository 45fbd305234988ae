"""Renders chat messages with the model's own template, in Jinja's sandbox."""

import io
import json
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from pydantic_core import from_json

from kvrelay.errors import RequestError, StartError

_DEFAULT_VARIABLES = {"add_generation_prompt": True, "tools": None, "documents": None}
_MAX_RENDERED_CHARS = 8 << 20


class _GenerationTag(Extension):
    """Renders the body of `{% generation %}`, which marks the assistant's text for training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _join_within_limit(fragments: Iterable[str]) -> str:
    joined = io.StringIO()
    chars = 0
    for fragment in fragments:
        chars += len(fragment)
        if chars > _MAX_RENDERED_CHARS:
            raise RequestError(
                "The prompt is too long: "
                f"the limit for a chat is {_MAX_RENDERED_CHARS} characters.",
                "messages",
                "context_length_exceeded",
            )
        joined.write(fragment)
    return joined.getvalue()


def _to_json(value: Any, **options: Any) -> str:
    """Replaces Jinja's tojson, whose escaping of HTML chat templates do not expect."""
    options.setdefault("ensure_ascii", False)
    encoder = json.JSONEncoder(**options)
    if encoder.indent:  # Indenting can make a deeply nested value hundreds of times larger.
        return _join_within_limit(encoder.iterencode(value))
    return encoder.encode(value)


def _is_json(text: str) -> bool:
    try:
        from_json(text, allow_inf_nan=False)
    except ValueError:
        return False
    return True


class ChatTemplate:
    """A compiled chat template. With an empty `source`, it refuses every chat."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.tests["json"] = _is_json  # Only the built-in templates use this.
        template_globals = {
            **special_tokens,
            "raise_exception": _raise_exception,
            "strftime_now": lambda pattern: datetime.now().strftime(pattern),
        }
        try:
            self._template = environment.from_string(source, template_globals) if source else None
        except TemplateError as error:
            raise StartError(f"The chat template is not valid Jinja: {error}") from None

    def render(
        self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any] = {}
    ) -> str:
        if self._template is None:
            raise RequestError(
                "This model has no chat template. Send a text prompt, "
                "or start the server with --chat-template."
            )
        context = {**_DEFAULT_VARIABLES, **variables, "messages": messages}
        try:
            return _join_within_limit(self._template.generate(context))
        except RequestError:
            raise
        except Exception as error:  # A template can raise anything that Python can.
            raise RequestError(
                f"The chat template refused these messages: {error}", "messages"
            ) from None
