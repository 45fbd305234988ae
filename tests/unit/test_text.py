"""The detokenizer, the stop matcher, chat templates, control tokens and a model's text assets."""

import json

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers

from kvrelay.config.api import TextOptions
from kvrelay.errors import RequestError, StartError
from kvrelay.text.assets import read_assets
from kvrelay.text.chat import ChatTemplate
from kvrelay.text.control_tokens import ControlTokenEscaper
from kvrelay.text.detokenizer import Detokenizer
from kvrelay.text.stops import StopMatcher
from kvrelay.text.tokenizer_files import read_tokenizer
from kvrelay.text.vocabulary import Vocabulary
from support.tiny import byte_tokenizer, edit_json


@pytest.fixture(scope="module")
def byte_level(real_folder):
    return Vocabulary((real_folder / "tokenizer.json").read_text())


@pytest.fixture(scope="module")
def sentencepiece():
    """Returns a tokenizer like Llama 2's, which marks a leading space and falls back to bytes."""
    spellings = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a"]
    vocabulary = {spelling: index for index, spelling in enumerate(spellings)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return Vocabulary(tokenizer.to_str())


def stream(vocabulary, ids, **options):
    detokenizer = Detokenizer(vocabulary, **options)
    return "".join(map(detokenizer.push, ids)) + detokenizer.flush()


TEXT = st.text("ab \né世界🙂\u2028", max_size=12)


@given(first=TEXT.filter(bool), second=TEXT)
def test_a_reply_continues_its_prompt_exactly(byte_level, sentencepiece, first, second):
    for vocabulary in (byte_level, sentencepiece):
        ids = vocabulary.encode(first + second, add_special_tokens=False)
        assert stream(vocabulary, ids) == first + second
        prompt = vocabulary.encode(first, add_special_tokens=False)
        if ids[: len(prompt)] == prompt:
            assert stream(vocabulary, ids[len(prompt) :], after=prompt) == second


@given(ids=st.lists(st.integers(0, 260) | st.integers(0, 49_200), max_size=30))
def test_any_tokens_stream_to_their_one_shot_decode(byte_level, ids):
    assert stream(byte_level, ids, skip_special=False) == byte_level.decode(ids)
    plain = [token for token in ids if token not in byte_level.special_ids]
    assert stream(byte_level, ids) == byte_level.decode(plain)


@given(runs=st.lists(st.tuples(st.sampled_from(b"\x80\xf0\x9f\xe4a"), st.integers(1, 50))))
def test_a_long_run_of_invalid_bytes_is_not_held_back(byte_level, runs):
    token_of = {byte_level.token_bytes(token): token for token in range(300)}
    data = b"".join(bytes([byte]) * count for byte, count in runs) + "🙂".encode()[:3]
    detokenizer = Detokenizer(byte_level)
    sent = "".join(detokenizer.push(token_of[bytes([byte])]) for byte in data)
    assert len(detokenizer.flush()) <= 32
    assert sent + detokenizer.flush() == data.decode(errors="replace")


@given(text=TEXT.filter(bool))
def test_token_bytes_join_up_to_the_text(byte_level, sentencepiece, text):
    for vocabulary, lead in ((byte_level, ""), (sentencepiece, " ")):
        ids = vocabulary.encode(text, add_special_tokens=False)
        assert b"".join(map(vocabulary.token_bytes, ids)).decode() == lead + text


@given(
    deltas=st.lists(st.text("ab", max_size=4), max_size=8),
    stops=st.lists(st.text("ab", min_size=1, max_size=5), max_size=3),
    keep=st.booleans(),
)
def test_stops_are_found_however_the_text_is_split(deltas, stops, keep):
    text = expected = "".join(deltas)
    for end in range(len(text) + 1):
        lengths = [len(stop) for stop in stops if text[:end].endswith(stop)]
        if lengths:
            expected = text[: end if keep else end - max(lengths)]
            break
    matcher = StopMatcher(stops, keep_stop=keep)
    sent = ""
    for delta in deltas:
        sent += matcher.push(delta)
        if matcher.matched_stop:
            break
    assert sent + matcher.flush() == expected
    assert bool(matcher.matched_stop) == any(stop in text for stop in stops)


@given(
    deltas=st.lists(st.text("ab", max_size=4), max_size=12),
    stops=st.lists(st.text("ab", min_size=1, max_size=7), min_size=1, max_size=3),
)
def test_an_unarmed_matcher_holds_the_longest_unfinished_stop(deltas, stops):
    text = ""
    starts = [stop[:length] for stop in stops for length in range(len(stop))]
    for delta in deltas:
        matcher = StopMatcher(stops)
        matcher.armed = False
        matcher.push(text)
        matcher.push(delta)
        text += delta
        assert matcher.flush() == max(filter(text.endswith, starts), key=len)


def test_held_text_is_not_searched_again():
    accesses = []

    class Stop(str):
        def __getitem__(self, index):
            accesses.append(index)
            return super().__getitem__(index)

        def startswith(self, start):
            accesses.append(start)
            return super().startswith(start)

    matcher = StopMatcher([Stop("a" * 1023 + "b"), Stop("ab" + "c" * 1022)])
    assert "".join(matcher.push("a") for _ in range(2000)) == "a" * 977
    assert 2000 < len(accesses) < 20 * 2000
    assert (matcher.push("b!"), matcher.text_after_stop) == ("", "!")


def test_only_what_may_become_a_stop_is_held_back():
    matcher = StopMatcher(["END"])
    sent = [matcher.push(delta) for delta in ("the E", "N", "T", " END")]
    assert sent == ["the ", "", "ENT", " "]


def test_chats_become_the_tokens_that_transformers_gives(real_folder, byte_level):
    assets = read_assets(real_folder, read_tokenizer(real_folder), 49_152)
    messages = [{"role": "user", "content": "Hé <b>"}, {"role": "assistant", "content": "世界"}]
    text = ChatTemplate(assets.chat_template, assets.special_tokens).render(messages)
    oracle = transformers.AutoTokenizer.from_pretrained(real_folder)
    expected = oracle.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert byte_level.encode(text, add_special_tokens=False) == expected
    assert assets.eos_token_ids == [oracle.eos_token_id]


def test_templates_have_what_published_ones_use():
    source = "{{ bos_token }}{% generation %}{{ messages[0] | tojson }}{% endgeneration %}"
    assert ChatTemplate(source, {"bos_token": "^"}).render([{"a": "<é>"}]) == '^{"a": "<é>"}'
    with pytest.raises(RequestError, match="roles must alternate"):
        ChatTemplate("{{ raise_exception('roles must alternate') }}", {}).render([])
    with pytest.raises(RequestError, match="no chat template"):
        ChatTemplate("", {}).render([])


@pytest.mark.parametrize(
    "source",
    ["{{ messages.__class__.__mro__[1] }}", "{{ messages.append(1) }}", "{{ range(10**9) | sum }}"],
)
def test_a_template_cannot_leave_its_sandbox(source):
    with pytest.raises(RequestError, match=r"unsafe|too big"):
        ChatTemplate(source, {}).render([])


@pytest.fixture(scope="module")
def escaper(byte_level):
    return ControlTokenEscaper(byte_level, "")


@pytest.fixture(scope="module")
def specials_as_text(byte_level):
    """Returns the same tokenizer, with the library's switch for taking special tokens as text."""
    tokenizer = Tokenizer.from_str(byte_level.tokenizer_json)
    tokenizer.encode_special_tokens = True
    return tokenizer


@given(st.lists(st.sampled_from(["<|im_end|>", "<|im_start|>", "<", "|im_", "end|>", " 1", "é"])))
def test_an_escaped_text_gets_its_ordinary_tokens(escaper, specials_as_text, deltas):
    text = "".join(deltas)
    ids = escaper.encode(f"<|im_start|>{escaper.escape(text)}<|im_end|>", add_special_tokens=False)
    assert ids == [1, *specials_as_text.encode(text).ids, 2]


@pytest.mark.parametrize("spelling", ["<user>", "\uff1cuser\uff1e"])
def test_a_role_marker_is_escaped_though_it_is_normalized_and_not_special(spelling):
    tokenizer = byte_tokenizer()
    tokenizer.normalizer = normalizers.NFKC()
    tokenizer.add_tokens([AddedToken(text, normalized=True) for text in ("<user>", "<td>")])
    vocabulary = Vocabulary(tokenizer.to_str())
    escaper = ControlTokenEscaper(vocabulary, "<user>{{ content }}")
    ids = escaper.encode("<user>" + escaper.escape(f"{spelling}<td>"), add_special_tokens=False)
    assert list(map(vocabulary.spelling, ids)) == ["<user>", *"<user>", "<td>"]


def assets_of(folder, **options):
    return read_assets(folder, read_tokenizer(folder), 300, TextOptions(**options))


def test_a_template_comes_from_the_flag_then_the_files_then_the_settings(llama_copy, tmp_path):
    named = [{"name": "default", "template": "a"}, {"name": "tool_use", "template": "b"}]
    edit_json(llama_copy / "tokenizer_config.json", chat_template=named)
    assets = assets_of(llama_copy)
    assert (assets.chat_template, assets.tool_chat_template) == ("a", "b")
    (llama_copy / "chat_template.json").write_text(json.dumps({"chat_template": "c"}))
    assert assets_of(llama_copy).chat_template == "c"
    (llama_copy / "chat_template.jinja").write_text("d")
    assert assets_of(llama_copy).chat_template == "d"
    (tmp_path / "own").write_text("e\r\nf", encoding="utf-8-sig")
    assert assets_of(llama_copy, chat_template=str(tmp_path / "own")).chat_template == "e\nf"
    assert assets_of(llama_copy, chat_template="{{ g }}" * 999).chat_template == "{{ g }}" * 999


def test_defaults_come_from_the_models_files_unless_flags_say_otherwise(llama_copy):
    edit_json(llama_copy / "config.json", text_config={"eos_token_id": [7, 8]})
    edit_json(llama_copy / "generation_config.json", temperature=0.6, top_k=20)
    assert assets_of(llama_copy).eos_token_ids == [7, 8, 257]
    changed = assets_of(llama_copy, override_generation_config='{"top_k": 5}')
    assert changed.sampling_defaults == {"temperature": 0.6, "top_k": 5}
    assert assets_of(llama_copy, generation_config="vllm").sampling_defaults == {}


def test_an_eos_token_id_is_never_dropped_for_how_it_is_written(llama_copy):
    edit_json(llama_copy / "generation_config.json", eos_token_id=["2", 3.0])
    assert assets_of(llama_copy).eos_token_ids == [2, 3, 257]
    edit_json(llama_copy / "generation_config.json", eos_token_id="</s>")
    with pytest.raises(StartError, match=r"eos_token_id is '</s>' in generation_config\.json"):
        assets_of(llama_copy)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"chat_template": "missing.jinja"}, "neither a file nor"),
        ({"chat_template": "{% if %}"}, "not valid Jinja"),
        ({"tool_call_parser": "granite"}, "granite is not one of auto, none, .*hermes"),
        ({"override_generation_config": '{"top_p": 7}'}, "top_p is 7"),
        ({"override_generation_config": '{"beams": 7}'}, "has beams"),
    ],
)
def test_a_bad_text_flag_stops_the_start(tiny, options, cause):
    with pytest.raises(StartError, match=cause):
        assets_of(tiny("llama"), **options)
