"""A reasoning item's `encrypted_content`, with which a client hands the reasoning back.

It is encoded and not encrypted, because the same item shows the client the reasoning as text. So
any gateway can read it, and there is no key to share or to lose.
"""

import base64

_PREFIX = "kvrelay.v1."


def encode(reasoning: str) -> str:
    return _PREFIX + base64.b64encode(reasoning.encode()).decode()


def decode(encrypted_content: str) -> str:
    """Returns "" for another server's content. Raises ValueError if ours is damaged."""
    if not encrypted_content.startswith(_PREFIX):
        return ""
    try:
        return base64.b64decode(encrypted_content.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        raise ValueError("is damaged, and must be sent back as it was received") from None
