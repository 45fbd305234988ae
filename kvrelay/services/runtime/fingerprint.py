"""What two workers must have in common before one may use the other's KV."""

import hashlib
from collections.abc import Mapping

PROTOCOL_VERSION = "3"


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def key_seed(fingerprint: Mapping[str, str]) -> bytes:
    """Seeds page keys, so that two models never share one."""
    return hashlib.sha256(repr(sorted(fingerprint.items())).encode()).digest()


def difference(ours: Mapping[str, str], theirs: Mapping[str, str]) -> str:
    """Names the fields that differ. Empty if none does."""
    return ", ".join(
        f"{field} ({ours.get(field)} against {theirs.get(field)})"
        for field in sorted({*ours, *theirs})
        if ours.get(field) != theirs.get(field)
    )
