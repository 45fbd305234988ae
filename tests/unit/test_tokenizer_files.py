"""Tokenizers that come without a tokenizer.json: tiktoken's ranks, and a model's own code."""

import base64
import json
from collections import Counter
from itertools import pairwise

import pytest
import tiktoken
from hypothesis import given
from hypothesis import strategies as st

from kvrelay.errors import StartError
from kvrelay.text.tiktoken_ranks import KIMI_PATTERN
from kvrelay.text.tokenizer_files import read_tokenizer
from kvrelay.text.vocabulary import Vocabulary

WORDS = ["the", " The", "THE", "'ll", "中文", "漢字", "12345", "  ", "\r\n", "aaa", "é", "🙂", "?!"]
TOKENIZER_CODE = """
import base64, tiktoken, transformers

class Custom(transformers.PreTrainedTokenizer):
    def __init__(self, **options):
        ranks = {bytes([byte]): byte for byte in range(256)} | {b"ab": 256}
        self.model = tiktoken.Encoding(
            "custom", pat_str=r"\\w+|\\W", mergeable_ranks=ranks, special_tokens={"<end>": 258}
        )
        super().__init__(**options)

    vocab_size = 259

    def get_vocab(self):
        return {}
"""


def trained_ranks():
    """Trains a small BPE on pairs of WORDS, and returns it in tiktoken's form."""
    ranks = {bytes([byte]): byte for byte in range(256)}
    texts = [first + second for first in WORDS for second in WORDS]
    words = [[bytes([byte]) for byte in text.encode()] for text in texts]
    for _ in range(120):
        pairs = (left + right for word in words for left, right in pairwise(word))
        counts = Counter(pair for pair in pairs if pair not in ranks)
        merged, _ = counts.most_common(1)[0]
        ranks[merged] = len(ranks)
        for word in words:
            for index in reversed(range(len(word) - 1)):
                if b"".join(word[index : index + 2]) == merged:
                    word[index : index + 2] = [merged]
    return ranks


@pytest.fixture(scope="module")
def kimi(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kimi")
    ranks = trained_ranks()
    lines = (f"{base64.b64encode(token).decode()} {rank}\r\n" for token, rank in ranks.items())
    (folder / "tiktoken.model").write_text("".join(lines))
    settings = {
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {len(ranks) + 2: {"content": "<|im_end|>", "special": True}},
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    special = {"<|im_end|>": len(ranks) + 2}
    oracle = tiktoken.Encoding(
        "kimi", pat_str=KIMI_PATTERN, mergeable_ranks=ranks, special_tokens=special
    )
    return Vocabulary(read_tokenizer(folder)), oracle


@pytest.mark.slow
@given(
    fragments=st.lists(st.sampled_from([*WORDS, "<|im_end|>"]) | st.text(max_size=3), max_size=20)
)
def test_kimis_tokenizer_gives_tiktokens_ids(kimi, fragments):
    ours, oracle = kimi
    text = "".join(fragments)
    ids = ours.encode(text, add_special_tokens=True)
    assert ids == oracle.encode(text, allowed_special="all")
    assert ours.decode(ids) == text


def test_tokenizer_code_runs_only_when_it_is_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "cache")
    )
    settings = {"auto_map": {"AutoTokenizer": ["custom.Custom", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "custom.py").write_text(TOKENIZER_CODE)
    with pytest.raises(StartError, match="pass --trust-remote-code"):
        read_tokenizer(tmp_path)
    vocabulary = Vocabulary(read_tokenizer(tmp_path, str(tmp_path)))
    assert vocabulary.encode("abc<end>", add_special_tokens=False) == [256, 99, 258]
