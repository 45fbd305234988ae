"""Tells the operator about the parts of requests that are accepted but cannot be honoured."""

import logging

_MAX_WARNINGS = 64  # A message may quote a client, so there is no end to the different ones.

logger = logging.getLogger(__name__)
_logged: set[str] = set()


def warn_once(message: str) -> None:
    if message not in _logged and len(_logged) < _MAX_WARNINGS:
        _logged.add(message)
        logger.warning("%s", message)
