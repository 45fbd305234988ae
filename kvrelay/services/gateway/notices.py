"""Tells the operator, once, about each thing that clients ask for and the server leaves out."""

import logging

_MAX_NOTICES = 64  # Clients choose a part of some messages, so their number needs a bound.

logger = logging.getLogger(__name__)
_logged: set[str] = set()


def warn_once(message: str) -> None:
    if message not in _logged and len(_logged) < _MAX_NOTICES:
        _logged.add(message)
        logger.warning("%s", message)


def left_out_of_result(media: str) -> str:
    """Returns what the model reads in place of an image or a file that a tool has returned."""
    warn_once(f"A tool's result has a part of type {media!r}, which is left out.")
    return f"[The {media} was left out, because this model reads only text.]"
