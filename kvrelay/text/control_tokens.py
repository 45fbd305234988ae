"""Keeps a message's text from becoming control tokens, with which it could forge a turn.

Before the chat template runs, an escape is inserted into each control token that a message spells.
The tokenizer looks for added tokens first, and so finds none there. Its normalizer then removes the
escape, and the text gets the ordinary tokens that it would have had.
"""

import re
import secrets
from collections.abc import Iterable, Iterator
from itertools import groupby, islice
from typing import Any

from tokenizers import AddedToken, normalizers

from kvrelay.text.encoder import Encoder
from kvrelay.text.vocabulary import Vocabulary

# Digits pass unchanged through any filter that a template applies. A client cannot guess these.
_ESCAPE = str(10**23 + secrets.randbelow(10**23))
_BETWEEN_BARS = re.compile(r"<[|\uff5c].+[|\uff5c]>")  # as in <|im_start|>
_MARKER_BEGINNINGS = "<[]\uff5c"  # MiniMax's begin with "]", and one of DeepSeek's with a wide bar.
# These normalizers can turn other characters into a control token's spelling.
_FOLDING_NORMALIZERS = re.compile("NFK|Lowercase|Precompiled")
_MATCHES_NOTHING = "(?!)"


class ControlTokenEscaper:
    """Escapes the control tokens in a client's text, and encodes the prompt that holds it."""

    def __init__(self, vocabulary: Vocabulary, template: str) -> None:
        self._vocabulary = vocabulary
        added_tokens = vocabulary.added_tokens.values()
        control_tokens = [token for token in added_tokens if _is_control_token(token, template)]
        spellings = sorted(token.content for token in control_tokens)
        self._pattern = re.compile(_first_character_pattern(spellings) or _MATCHES_NOTHING)
        self._normalizer_folds = bool(_FOLDING_NORMALIZERS.search(vocabulary.normalizer_repr))
        # A token that is looked for after normalizing would be found once the escape is gone.
        unnormalized = [_unnormalized(token) for token in control_tokens if token.normalized]
        tokenizer = vocabulary.modified_tokenizer(
            replaced_tokens=unnormalized, first_normalizer=normalizers.Replace(_ESCAPE, "")
        )
        self._unescaping_encoder = Encoder(tokenizer)

    def count(self, text: str, limit: int) -> int:
        """Counts the control tokens that the text spells, but stops at one more than `limit`."""
        return sum(1 for _ in islice(self._pattern.finditer(text), limit + 1))

    def escape(self, value: Any) -> Any:
        """Escapes a string, or every string within a JSON value."""
        if isinstance(value, str):
            return self._pattern.sub(rf"\g<0>{_ESCAPE}", value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.escape, value))
        return value

    def encoder_for(self, text: str) -> Encoder:
        """Returns the encoder for a rendered chat. Most chats can use the plain one."""
        if self._normalizer_folds or _ESCAPE in text:
            return self._unescaping_encoder
        return self._vocabulary.encoder

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        return self.encoder_for(text).encode(text, add_special_tokens=add_special_tokens)


def _is_control_token(token: AddedToken, template: str) -> bool:
    spelling = token.content
    if len(spelling.strip()) <= 1:  # It has no room for an escape.
        return False
    if token.special or _BETWEEN_BARS.fullmatch(spelling):
        return True
    # Many models do not flag their role markers as special, but their templates show them.
    return spelling[0] in _MARKER_BEGINNINGS and spelling in template


def _unnormalized(token: AddedToken) -> AddedToken:
    return AddedToken(
        token.content,
        normalized=False,
        single_word=token.single_word,
        lstrip=token.lstrip,
        rstrip=token.rstrip,
        special=token.special,
    )


def _first_character_pattern(sorted_spellings: Iterable[str]) -> str:
    """Returns a regex that consumes only a spelling's first character, to find overlapping ones."""
    return "|".join(
        f"{re.escape(first)}(?={_trie_pattern(suffixes)})"
        for first, suffixes in _group_by_first_character(sorted_spellings)
    )


def _trie_pattern(sorted_strings: list[str]) -> str:
    """Returns a regex for any of the strings, in which they share their prefixes.

    A plain list of a thousand spellings would be tried in full at each "<" of a text.
    """
    if len(sorted_strings) == 1 or not sorted_strings[0]:
        return re.escape(sorted_strings[0])
    branches = [
        re.escape(first) + _trie_pattern(suffixes)
        for first, suffixes in _group_by_first_character(sorted_strings)
    ]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"


def _group_by_first_character(sorted_strings: Iterable[str]) -> Iterator[tuple[str, list[str]]]:
    """Yields each first character, with what follows it in the strings that begin with it."""
    for first, group in groupby(sorted_strings, key=lambda string: string[0]):
        yield first, [string[1:] for string in group]
