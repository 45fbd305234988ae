"""The files beside tokenizer.json give the ids that AutoTokenizer gives."""

import itertools
import json
import random
import sys

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from tokenizers.trainers import BpeTrainer

from kvrelay.errors import StartError
from kvrelay.models.registry import FAMILIES
from kvrelay.text.assets import read_assets
from kvrelay.text.tokenizer_files import read_tokenizer
from kvrelay.text.vocabulary import Vocabulary

MARKERS = ["<s>", "</s>", "<unk>", "<|endoftext|>", "<own>", "<a>", "<b>", "<c>", "plain"]
WORDS = ["ok", " ok", " ", "  ", "\n", "12", " 3", "I'LL", "aB", "é", "e\u0301", "世", "!/"]
CLASSES = [None, "LlamaTokenizer", "LlamaTokenizerFast", "PreTrainedTokenizerFast"]
CLASSES += ["TokenizersBackend", "GPT2Tokenizer", "Qwen2Tokenizer", "Qwen3_5Tokenizer"]
CLASSES += ["GemmaTokenizer"]


def trained(tokenizer, alphabet=()):
    trainer = BpeTrainer(vocab_size=420, special_tokens=MARKERS[:3], initial_alphabet=alphabet)
    tokenizer.train_from_iterator(map("".join, itertools.product(WORDS, repeat=2)), trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return tokenizer


def sentencepiece():
    """Returns a tokenizer like Llama 2's, which puts a space after every added token."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    content = json.loads(trained(tokenizer).to_str())
    vocab = content["model"]["vocab"]
    vocab |= {f"<0x{byte:02X}>": len(vocab) + byte for byte in range(256)}
    return Tokenizer.from_str(json.dumps(content))


def byte_level():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    trained(tokenizer, pre_tokenizers.ByteLevel.alphabet())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    return tokenizer


def save(folder, tokenizer, model_type="llama", **files):
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    for name, content in ({"config": {"model_type": model_type}} | files).items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def assert_same_as_transformers(folder, texts):
    oracle = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    tokenizer_json = read_tokenizer(folder)
    ours = Vocabulary(tokenizer_json)
    # Until it is saved, a token that is also listed as normalized decodes with a stray space.
    saved = Tokenizer.from_str(oracle.backend_tokenizer.to_str())
    for text, special in itertools.product(texts, (True, False)):
        ids = oracle.encode(text, add_special_tokens=special)
        assert list(ours.encode(text, add_special_tokens=special)) == ids, (folder, text)
        assert ours.decode(ids) == saved.decode(ids, skip_special_tokens=False), (folder, text)
    flagged = {token_id for token_id, token in oracle.added_tokens_decoder.items() if token.special}
    assert ours.special_ids == flagged, folder
    named = read_assets(folder, tokenizer_json, 200_000).special_tokens
    assert named == oracle.special_tokens_map, folder
    return ours


def test_a_token_that_only_the_settings_list_is_one_token(tmp_path):
    tokenizer = byte_level()
    new_id = tokenizer.get_vocab_size()
    settings = {"added_tokens_decoder": {new_id: {"content": "<a>", "special": True}}}
    save(tmp_path, tokenizer, tokenizer_config=settings)
    ours = assert_same_as_transformers(tmp_path, ["ok<a>ok"])
    assert list(ours.encode("<a>", add_special_tokens=False)) == [new_id]


@pytest.mark.parametrize(("legacy", "last"), [(False, "ok"), (True, "▁ok")])
def test_only_a_legacy_llama_tokenizer_puts_a_space_after_a_special_token(tmp_path, legacy, last):
    settings = {"tokenizer_class": "LlamaTokenizer", "legacy": legacy}
    save(tmp_path, sentencepiece(), tokenizer_config=settings)
    ours = assert_same_as_transformers(tmp_path, ["ok</s>ok"])
    ids = ours.encode("ok</s>ok", add_special_tokens=False)
    assert list(map(ours.spelling, ids)) == ["▁ok", "</s>", last]


def random_files(rng, first_free_id, class_name):
    """Returns the contents of random settings files, by their names."""

    def with_random_flags(text, *flags):
        flags = ("lstrip", "rstrip", "single_word", "normalized", *flags)
        return {"content": text} | {flag: rng.random() < 0.3 for flag in flags}

    def random_subset(options):
        return {key: rng.choice(values) for key, values in options.items() if rng.random() < 0.4}

    def named_tokens(**extra_fields):
        tokens = [*MARKERS, *(with_random_flags(text) | extra_fields for text in MARKERS)]
        options = {f"{name}_token": tokens for name in ("bos", "eos", "unk", "pad", "mask")}
        return random_subset(options | {"additional_special_tokens": [rng.sample(MARKERS, 2)]})

    switches = ("legacy", "add_prefix_space", "add_bos_token", "add_eos_token")
    settings = named_tokens(__type="AddedToken") | random_subset(
        dict.fromkeys(switches, (True, False))
    )
    settings |= random_subset(
        {
            "extra_special_tokens": [{}, {"audio_token": "<b>"}, ["<c>", "<a>"]],
            "image_token": MARKERS,
            "clean_up_tokenization_spaces": [True],
        }
    )
    if class_name:
        settings["tokenizer_class"] = class_name
    listed = dict(enumerate(MARKERS[:3]))
    listed |= dict(enumerate(rng.sample(MARKERS[3:], 3), first_free_id + rng.choice([0, 0, 5])))
    if rng.random() < 0.5:
        decoder = {
            token_id: with_random_flags(text, "special") for token_id, text in listed.items()
        }
        settings["added_tokens_decoder"] = decoder
    added = {text: token_id for token_id, text in listed.items()}
    older_files = random_subset({"special_tokens_map": [named_tokens()], "added_tokens": [added]})
    return {"tokenizer_config": settings} | older_files


@pytest.mark.slow
def test_any_mix_of_settings_gives_the_ids_of_transformers(tmp_path):
    tokenizers = [sentencepiece(), byte_level()]
    for tokenizer in tokenizers:
        tokenizer.add_tokens(["<own>"])
    for seed in range(200):
        rng = random.Random(seed)
        model_type = rng.choice(["llama"] * 4 + sorted(FAMILIES))
        class_name = rng.choice(CLASSES)
        # In transformers, Gemma's class fails on a vocabulary that has no byte tokens.
        is_gemma = "gemma" in (class_name or model_type).lower()
        tokenizer = tokenizers[0] if is_gemma else rng.choice(tokenizers)
        files = random_files(rng, tokenizer.get_vocab_size(), class_name)
        texts = ["".join(rng.choices(WORDS + MARKERS, k=30)) for _ in range(6)]
        folder = save(tmp_path / str(seed), tokenizer, model_type, **files)
        assert_same_as_transformers(folder, texts)


def test_the_real_models_ids_are_those_of_transformers(real_folder):
    assert_same_as_transformers(real_folder, ["a  1\n\n2 ½ 345<|im_end|> x"])


@pytest.mark.slow
def test_mistrals_pattern_is_corrected_if_the_settings_ask(tmp_path):
    content = json.loads(byte_level().to_str())
    vocab = content["model"]["vocab"]
    vocab |= {f"filler{token_id}": token_id for token_id in range(len(vocab), 100_001)}
    tokenizer = Tokenizer.from_str(json.dumps(content))
    results = []
    for fix in (False, True):
        save(tmp_path, tokenizer, "mistral3", tokenizer_config={"fix_mistral_regex": fix})
        ours = assert_same_as_transformers(tmp_path, ["".join(WORDS)])
        results.append(ours.encode("aB", add_special_tokens=False))
    assert results[0] != results[1]
    save(tmp_path, tokenizer, "mistral3", tokenizer_config={}, tekken={})
    assert Vocabulary(read_tokenizer(tmp_path)).encode("aB", add_special_tokens=False) == results[1]


def test_a_rare_class_needs_transformers(tmp_path, monkeypatch):
    save(tmp_path, byte_level(), tokenizer_config={"tokenizer_class": "GPTNeoXTokenizer"})
    ours = Vocabulary(read_tokenizer(tmp_path))
    text = "".join(WORDS)
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path).encode(text)
    assert ours.encode(text, add_special_tokens=True) == expected
    assert byte_level().encode(text).ids != expected
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(StartError, match="Install transformers, or set tokenizer_class"):
        read_tokenizer(tmp_path)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"split_special_tokens": True}, "sets split_special_tokens"),
        ({"fast_tokenizer_files": ["tokenizer.4.0.json"]}, "sets fast_tokenizer_files"),
        ({"added_tokens_decoder": {"7": 7}}, "7 in place of a token"),
        ({"added_tokens_decoder": {"seven": {"content": "<a>"}}}, "'seven'"),
    ],
)
def test_a_setting_that_cannot_be_followed_is_refused_by_name(tmp_path, settings, cause):
    with pytest.raises(StartError, match=cause):
        read_tokenizer(save(tmp_path, byte_level(), tokenizer_config=settings))


def test_a_template_for_tools_is_found_where_transformers_saves_it(tmp_path):
    oracle = transformers.AutoTokenizer.from_pretrained(save(tmp_path, byte_level()))
    oracle.chat_template = {"default": "{{ a }}", "tool_use": "{{ b }}"}
    oracle.save_pretrained(tmp_path)
    assets = read_assets(tmp_path, read_tokenizer(tmp_path), 1000)
    assert (assets.chat_template, assets.tool_chat_template) == ("{{ a }}", "{{ b }}")
