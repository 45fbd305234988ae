"""A custom tool's input, which is free text.

Models are trained to call functions. So a custom tool is offered as a function with one string
parameter, and this module converts between that function's arguments and the text.
"""

import json
import re

from kvrelay.services.gateway.encoding import Json

_PARAMETER = "input"
_OPENING = re.compile(rf'\s*\{{\s*"{_PARAMETER}"\s*:\s*"')
_MAX_OPENING_CHARS = 64
# This matches a JSON string's content up to its closing quote, or up to an unfinished escape. The
# first half of a surrogate pair counts as unfinished until it is clear what follows.
_WHOLE_CHARACTERS = re.compile(
    r"""(?: [^"\\]++
          | \\[^u]
          | \\u (?![dD][89abAB]) [0-9a-fA-F]{4}
          | \\u [0-9a-fA-F]{4} (?: \\u [dD][c-fC-F][0-9a-fA-F]{2}
                                 | (?= [^\\] | \\[^u] | \\u (?![dD][c-fC-F]) [0-9a-fA-F]{4} ) )
        )*+""",
    re.VERBOSE,
)
_SURROGATE = re.compile("[\ud800-\udfff]")


def parameters(description: str) -> Json:
    """Returns the schema of the function that stands for a custom tool."""
    return {
        "type": "object",
        "properties": {_PARAMETER: {"type": "string", "description": description}},
        "required": [_PARAMETER],
        "additionalProperties": False,
    }


def as_arguments(text: str) -> str:
    return json.dumps({_PARAMETER: text}, ensure_ascii=False)


class InputDecoder:
    """Reads the input out of one call's arguments, while they arrive in pieces."""

    def __init__(self) -> None:
        self._unread = ""
        self._has_begun = False  # The input's opening quote has been read.
        self._has_stopped = False  # The input has ended, or the arguments do not begin with it.

    def push(self, arguments: str) -> str:
        """Returns what a piece of the arguments adds to the input."""
        if self._has_stopped:
            return ""
        unread = self._unread + arguments
        if not self._has_begun:
            opening = _OPENING.match(unread, endpos=_MAX_OPENING_CHARS)
            if opening is None:
                self._unread = unread
                self._has_stopped = len(unread) >= _MAX_OPENING_CHARS
                return ""
            self._has_begun = True
            unread = unread[opening.end() :]
        whole = _WHOLE_CHARACTERS.match(unread)
        assert whole  # The pattern also matches the empty string.
        self._unread = unread[whole.end() :]
        self._has_stopped = self._unread.startswith('"')
        return _without_surrogates(json.loads(f'"{whole[0]}"', strict=False))

    def finish(self, arguments: str) -> str | None:
        """Returns the rest of the input, given the whole arguments, or None if they hold none."""
        if self._has_begun:
            return ""
        try:
            members = json.loads(arguments, strict=False)
        except (ValueError, RecursionError):
            return None
        if not isinstance(members, dict):
            return None
        # A model may give the only parameter a name that suits the tool, such as "patch".
        text = next(iter(members.values())) if len(members) == 1 else members.get(_PARAMETER)
        return _without_surrogates(text) if isinstance(text, str) else None


def _without_surrogates(text: str) -> str:
    """JSON can spell half of a surrogate pair, which UTF-8 cannot hold."""
    return _SURROGATE.sub("\N{REPLACEMENT CHARACTER}", text)
