"""A tokenizer, with the facts about its tokens that serving needs."""

import re
from collections.abc import Iterable, Sequence
from functools import cache

from tokenizers import AddedToken, Tokenizer, decoders, normalizers
from tokenizers.normalizers import Normalizer

from kvrelay.text.encoder import Encoder

REPLACEMENT_CHARACTER = "\ufffd"  # what a decoder gives for bytes that are no whole character
_BYTE_FALLBACK_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Returns the byte that each letter stands for in byte-level BPE.

    A printable byte is spelled as itself, and the others as U+0100 onward, in order.
    """
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    unprintable = sorted(set(range(256)) - set(printable))
    alphabet = {chr(byte): byte for byte in printable}
    alphabet |= {chr(0x100 + index): byte for index, byte in enumerate(unprintable)}
    return alphabet


BYTE_BY_LETTER = _byte_level_alphabet()


class Vocabulary:
    """Encodes, decodes and describes the tokens of one tokenizer.json."""

    def __init__(self, tokenizer_json: str) -> None:
        tokenizer = Tokenizer.from_str(tokenizer_json)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self._tokenizer = tokenizer
        self._is_byte_level = "ByteLevel" in repr(tokenizer.decoder)
        self.tokenizer_json = tokenizer_json
        self.encoder = Encoder(tokenizer)
        self.normalizer_repr = repr(tokenizer.normalizer)
        self.longest_token_chars: int = max(map(len, tokenizer.get_vocab()))

        self.added_tokens = tokenizer.get_added_tokens_decoder()  # by id
        added = self.added_tokens.items()
        self.added_ids = {token.content: token_id for token_id, token in added}
        self.special_ids = frozenset(token_id for token_id, token in added if token.special)

        # These two are called for every token of every reply.
        self.token_bytes = cache(self._token_bytes)
        self.standalone_text = cache(self._standalone_text)

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        return self.encoder.encode(text, add_special_tokens=add_special_tokens)

    def modified_tokenizer(
        self, *, replaced_tokens: Iterable[AddedToken], first_normalizer: Normalizer
    ) -> Tokenizer:
        """Returns a tokenizer with other flags on some added tokens, and one more normalizer.

        It shares this one's vocabulary and merges, which may take 100 MB.
        """
        original = self._tokenizer
        tokenizer = Tokenizer(original.model)
        steps = [first_normalizer]
        if original.normalizer is not None:
            steps.append(original.normalizer)
        tokenizer.normalizer = normalizers.Sequence(steps)
        tokenizer.pre_tokenizer = original.pre_tokenizer
        tokenizer.post_processor = original.post_processor
        replacements = {token.content: token for token in replaced_tokens}
        # The tokens get the same ids only if they are added in the same order.
        in_order = [self.added_tokens[token_id] for token_id in sorted(self.added_tokens)]
        tokenizer.add_tokens([replacements.get(token.content, token) for token in in_order])
        return tokenizer

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))

    def decode_long(self, ids: Sequence[int]) -> str:
        """Decodes like `decode`, but releases the GIL meanwhile."""
        return str(self._tokenizer.decode_batch([ids], skip_special_tokens=False)[0])

    def text_bytes(self, ids: Iterable[int]) -> int:
        """Estimates the size of the decoded text, without building it."""
        return sum(map(len, map(self.token_bytes, ids)))

    def spelling(self, token_id: int) -> str:
        """Returns the token as tokenizer.json spells it."""
        return self._tokenizer.id_to_token(token_id) or ""

    def _standalone_text(self, token_id: int) -> str | None:
        """Returns the text that a token adds after a whole character.

        Returns None if that text may depend on the neighbouring tokens.
        """
        if not isinstance(self._tokenizer.decoder, decoders.ByteLevel):
            return None
        text = self.decode([token_id])
        return None if REPLACEMENT_CHARACTER in text else text

    def _token_bytes(self, token_id: int) -> bytes:
        """Returns a token's bytes. The embedding's padding rows beyond the tokenizer have none."""
        spelling = self.spelling(token_id)
        if token_id in self.added_tokens:
            return spelling.encode()
        if self._is_byte_level and all(letter in BYTE_BY_LETTER for letter in spelling):
            return bytes(BYTE_BY_LETTER[letter] for letter in spelling)
        if match := _BYTE_FALLBACK_TOKEN.fullmatch(spelling):
            return bytes.fromhex(match[1])
        return spelling.replace("▁", " ").encode()
