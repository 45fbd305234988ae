"""Reasoning as an opaque text, which a client hands back in its next turn.

That is a reasoning item's `encrypted_content`, or the signature of a thinking block that is not
shown. It is encoded and not encrypted, because a client may ask for the reasoning as text anyway.
So any gateway can read it, and there is no key to share or to lose.
"""

import base64

_PREFIX = "kvrelay.v1."


def encode(reasoning: str) -> str:
    return _PREFIX + base64.b64encode(reasoning.encode()).decode()


def decode(carried: str) -> str:
    """Returns "" for another server's content. Raises ValueError if ours is damaged."""
    if not carried.startswith(_PREFIX):
        return ""
    try:
        return base64.b64decode(carried.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        raise ValueError("is damaged, and must be sent back as it was received") from None
