"""Names for the content of full pages. Each stands for every token up to its page's end."""

from array import array
from collections.abc import Sequence
from hashlib import blake2b

BLOCK_HASH_BYTES = 16


class BlockHasher:
    def __init__(self, fingerprint: bytes, cache_salt: str, page_tokens: int) -> None:
        self.keys: list[bytes] = []
        self._page_tokens = page_tokens
        self._last = blake2b(
            cache_salt.encode(), key=fingerprint, digest_size=BLOCK_HASH_BYTES
        ).digest()

    def extend(self, tokens: Sequence[int]) -> list[bytes]:
        """The keys of all full pages of `tokens`, which may only have grown since the last call."""
        size = self._page_tokens
        for start in range(len(self.keys) * size, len(tokens) - size + 1, size):
            content = self._last + array("i", tokens[start : start + size]).tobytes()
            self._last = blake2b(content, digest_size=BLOCK_HASH_BYTES).digest()
            self.keys.append(self._last)
        return self.keys
