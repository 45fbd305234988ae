"""Block hashes name the content of full pages. Each covers every token up to its page's end."""

from array import array
from collections.abc import Sequence
from hashlib import blake2b

BLOCK_HASH_BYTES = 16


class BlockHasher:
    """Hashes one sequence's pages as the sequence grows. Each hash includes the one before it."""

    def __init__(
        self, fingerprint: bytes, cache_salt: str, page_tokens: int, reply_start: int | None = None
    ) -> None:
        """With `reply_start`, a page that has a reply's tokens never passes for a prompt's."""
        self._reply_start = reply_start
        self._hashes: list[bytes] = []
        self._page_tokens = page_tokens
        seed = blake2b(cache_salt.encode(), key=fingerprint, digest_size=BLOCK_HASH_BYTES)
        self._parent_hash = seed.digest()

    def extend(self, tokens: Sequence[int]) -> list[bytes]:
        """Returns the hashes of all full pages. `tokens` may only grow from call to call."""
        size = self._page_tokens
        first_unhashed = len(self._hashes) * size
        for start in range(first_unhashed, len(tokens) - size + 1, size):
            content = self._parent_hash + array("i", tokens[start : start + size]).tobytes()
            if self._reply_start is not None and start + size > self._reply_start:
                content += self._reply_start.to_bytes(4, "little")
            self._parent_hash = blake2b(content, digest_size=BLOCK_HASH_BYTES).digest()
            self._hashes.append(self._parent_hash)
        return self._hashes
