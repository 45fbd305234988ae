"""Fits a level of reasoning effort to a chat template. Each family has its own few levels."""

from contextlib import suppress
from typing import Any

from kvrelay.errors import RequestError
from kvrelay.text.chat import ChatTemplate
from kvrelay.text.history import TemplateNeeds

_LEVELS = ("max", "xhigh", "high", "medium", "low", "minimal", "none")


def nearest_effort(
    wanted: str, template: ChatTemplate, needs: TemplateNeeds, variables: dict[str, Any]
) -> str:
    """Returns the nearest level that the template accepts, and the higher one of two as near.

    If it accepts none, `wanted` is returned, and the real chat then shows the cause.
    """
    if wanted not in _LEVELS:
        return wanted

    def distance(level: str) -> int:
        return abs(_LEVELS.index(level) - _LEVELS.index(wanted))

    for level in sorted(_LEVELS, key=distance):
        with suppress(RequestError):
            with_level = needs.adapt_variables(variables | {"reasoning_effort": level})
            template.render([{"role": "user", "content": "Hello"}], with_level)
            return level
    return wanted
