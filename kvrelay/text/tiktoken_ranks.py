"""Converts tiktoken's ranked byte strings to a tokenizer.json that gives the same ids."""

import base64
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

from kvrelay.errors import StartError
from kvrelay.models.reading import read_text
from kvrelay.text.vocabulary import BYTE_BY_LETTER

_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
# This pattern cuts text into the words within which Kimi's tokens are merged.
KIMI_PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
        f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)
_KIMI_RESERVED_TOKENS = 256


def read_kimi_tokenizer(path: Path, added_tokens_decoder: Mapping[str, Mapping[str, Any]]) -> str:
    """Converts Kimi's tiktoken.model, whose lines each hold a token in base64 and its rank."""
    try:
        lines = (line.split() for line in read_text(path).splitlines() if line.strip())
        ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}
        listed = {int(token_id): entry for token_id, entry in added_tokens_decoder.items()}
        end_id = min(max(listed, default=0) + 1, len(ranks) + _KIMI_RESERVED_TOKENS)
        added = {}
        for token_id in range(len(ranks), end_id):
            entry = listed.get(token_id, {"content": _reserved_spelling(token_id)})
            added[str(entry["content"])] = bool(entry.get("special", True))
        return _convert(ranks, KIMI_PATTERN, added)
    except (ValueError, KeyError, AttributeError) as error:
        raise StartError(f"{path} is not a valid tiktoken file: {error}.") from None


def convert_encoding(encoding: Any) -> str:
    """Converts a tiktoken.Encoding."""
    ranks = encoding._mergeable_ranks
    spellings = {token_id: spelling for spelling, token_id in encoding._special_tokens.items()}
    added = {
        spellings.get(token_id, _reserved_spelling(token_id)): True
        for token_id in range(len(ranks), encoding.n_vocab)
    }
    return _convert(ranks, encoding._pat_str, added)


def _reserved_spelling(token_id: int) -> str:
    """Names an unused id, which must be filled so that the tokens after it get their own ids."""
    return f"<|reserved_token_{token_id}|>"


def _convert(ranks: Mapping[bytes, int], pattern: str, added: Mapping[str, bool]) -> str:
    """Returns a tokenizer.json.

    `added` has the tokens that follow the ranked ones, in order, and says whether each is special.
    """
    tokenizer = bpe_tokenizer(ranks, pattern)
    tokenizer.add_tokens(
        [AddedToken(text, special=special, normalized=False) for text, special in added.items()]
    )
    return str(tokenizer.to_str())


def bpe_tokenizer(
    ranks: Mapping[bytes, int], pattern: str, leading_tokens: Sequence[str] = ()
) -> Tokenizer:
    """Returns a tokenizer with no added tokens. `leading_tokens` get the ids before the ranked."""
    if sorted(ranks.values()) != list(range(len(ranks))):
        raise ValueError("its ranks do not count up from 0")
    letters = {byte: letter for letter, byte in BYTE_BY_LETTER.items()}
    vocab = {token.decode("latin-1").translate(letters): rank for token, rank in ranks.items()}
    # tiktoken joins whichever neighbours make the lowest-ranked token, so every cut is a merge.
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(vocab, key=vocab.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in vocab and token[cut:] in vocab
    ]
    ids = {token: token_id for token_id, token in enumerate(leading_tokens)}
    ids |= {token: len(leading_tokens) + rank for token, rank in vocab.items()}
    if len(ids) < len(leading_tokens) + len(vocab):
        raise ValueError("a token occurs twice")
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
