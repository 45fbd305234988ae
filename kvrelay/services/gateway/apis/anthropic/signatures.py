"""The signatures of thinking blocks. They prove nothing, and the server checks none.

Clients send a block back only if it has one. Where the client has asked not to be shown the
reasoning, the signature carries it to the next turn.
"""

import base64

PLAIN = "kvrelay"
_CARRIER_PREFIX = "kvrelay:"


def carrying(reasoning: str) -> str:
    return _CARRIER_PREFIX + base64.b64encode(reasoning.encode()).decode()


def reasoning_in(signature: str) -> str:
    """Returns the reasoning that a signature carries, or "" for any other signature."""
    if not signature.startswith(_CARRIER_PREFIX):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_CARRIER_PREFIX), validate=True).decode()
    except ValueError:
        return ""
