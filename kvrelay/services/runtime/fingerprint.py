"""Compares fingerprints: what two workers must have in common before one may use the other's KV.

A fingerprint maps names such as "weights", "tokenizer" and "protocol" to short texts.
"""

import hashlib
import json
from collections.abc import Mapping

PROTOCOL_VERSION = "8"
# Raise this with any change to the bits or the layout of a page, for the same model and flags.
# Otherwise the disk tier would serve an earlier release's pages as this one's.
ARITHMETIC_REVISION = 1
_SHORT_HASH_CHARS = 32


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:_SHORT_HASH_CHARS]


def block_hash_seed(fingerprint: Mapping[str, str]) -> bytes:
    """Returns the seed of a model's block hashes, so that two models never share a block hash.

    The protocol shapes no page and is left out, so that pages on disk outlast an upgrade. Routers
    and links check it by itself.
    """
    fields = {name: value for name, value in fingerprint.items() if name != "protocol"}
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).digest()


def difference(ours: Mapping[str, str], theirs: Mapping[str, str]) -> str:
    """Lists the fields that differ, with both values. Returns "" if none does."""
    return ", ".join(
        f"{field} ({ours.get(field)} against {theirs.get(field)})"
        for field in sorted({*ours, *theirs})
        if ours.get(field) != theirs.get(field)
    )
