"""OpenAI's API through its SDK, with the real model."""

import json
import socket
from urllib.parse import urlsplit

import openai
import pytest

from support.front import eventually
from support.processes import REAL_MODEL

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"model": REAL_MODEL, "temperature": 0}


@pytest.fixture(scope="module")
def sdk(served):
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def test_a_chat_is_answered_alike_streamed_or_not(sdk):
    request = {"messages": QUESTION, "logprobs": True, "top_logprobs": 2, **GREEDY}
    whole = sdk.chat.completions.create(**request)
    (choice,) = whole.choices
    assert "Paris" in choice.message.content
    assert choice.finish_reason == "stop"
    assert whole.usage.completion_tokens == len(choice.logprobs.content)
    assert all(entry.top_logprobs[0].token == entry.token for entry in choice.logprobs.content)

    *chunks, last = sdk.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    streamed = [chunk.choices[0] for chunk in chunks]
    assert streamed[0].delta.role == "assistant"
    assert "".join(part.delta.content for part in streamed) == choice.message.content
    assert [
        entry for part in streamed for entry in part.logprobs.content
    ] == choice.logprobs.content
    assert [part.finish_reason for part in streamed] == [None] * (len(streamed) - 1) + ["stop"]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert last.usage.prompt_tokens_details.cached_tokens == 32


def test_a_reply_can_be_sent_back_as_history(sdk):
    parts = [{"role": "user", "content": [{"type": "text", "text": QUESTION[0]["content"]}]}]
    first = sdk.chat.completions.create(messages=parts, **GREEDY)
    history = [*QUESTION, first.choices[0].message.model_dump(), *QUESTION]
    second = sdk.chat.completions.create(messages=history, max_completion_tokens=3, **GREEDY)
    assert second.usage.completion_tokens == 3
    assert second.usage.prompt_tokens_details.cached_tokens >= 32


def test_text_and_its_token_ids_complete_alike(sdk):
    extra = {"return_token_ids": True, "ignore_eos": True}
    (text,) = sdk.completions.create(prompt="1, 2,", logprobs=1, extra_body=extra, **GREEDY).choices
    assert (len(text.token_ids), text.finish_reason) == (16, "length")
    assert "".join(text.logprobs.tokens) == text.text
    assert text.logprobs.text_offset[-1] == len(text.text) - len(text.logprobs.tokens[-1])
    by_ids = sdk.completions.create(prompt=text.prompt_token_ids, extra_body=extra, **GREEDY)
    assert by_ids.choices[0].text == text.text


def test_no_part_of_a_stop_string_leaks(sdk):
    request = {"prompt": "1, 2, 3,", "max_tokens": 30, **GREEDY}
    full = sdk.completions.create(**request).choices[0].text
    # The first stop string begins to match, and then does not.
    stop = ["5, 7", "6, 7"]
    whole = sdk.completions.create(**request, stop=stop)
    assert whole.choices[0].text == full[: full.index("6, 7")]
    assert whole.choices[0].finish_reason == "stop"
    assert whole.usage.completion_tokens < 30
    chunks = sdk.completions.create(**request, stop=stop, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole.choices[0].text


def test_characters_that_span_tokens_arrive_whole(sdk):
    request = {"prompt": "🦀龘" * 12, "max_tokens": 24, "logprobs": 0, **GREEDY}
    whole = sdk.completions.create(**request).choices[0]
    texts = [chunk.choices[0].text for chunk in sdk.completions.create(**request, stream=True)]
    assert "".join(texts) == whole.text
    assert whole.text.startswith("🦀龘🦀龘")
    assert "" in texts
    assert "\ufffd" not in "".join(texts[:-1])


def test_a_seed_repeats_and_no_seed_varies(sdk):
    def story(**options):
        reply = sdk.completions.create(model=REAL_MODEL, prompt="Once", temperature=1.5, **options)
        return reply.choices[0].text

    assert story(seed=1) == story(seed=1) != story(seed=2)
    assert story() != story()


def test_the_model_is_listed_and_the_probes_answer(sdk, served):
    assert [(model.id, model.max_model_len) for model in sdk.models.list()] == [(REAL_MODEL, 8192)]
    assert [served.http.get(path).status_code for path in ("/health", "/ready")] == [200, 200]
    assert served.cluster()["redis"] == "connected"
    assert served.http.get("/v1/nothing").json()["error"]["message"] == "Not Found"


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_ends_its_request(served, stream):
    body = json.dumps({"prompt": "Go", "max_tokens": 8000, "ignore_eos": True, "stream": stream})
    head = (
        f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    with socket.create_connection(("127.0.0.1", urlsplit(served.url).port)) as connection:
        connection.sendall((head + body).encode())
        eventually(lambda: served.worker("decode")["running"])
    # The timeout is far too short for all 8,000 steps.
    eventually(lambda: not served.worker("decode")["running"], timeout_s=20)
    served.settle()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "status", "cause"),
    [
        ({"model": "gpt-4"}, 404, "'gpt-4' does not exist"),
        ({"prompt": [5] * 8192}, 400, "8192 tokens"),
        ({"prompt": "word " * 9000}, 400, "maximum context length is 8192"),
        ({"prompt": "x" * 5_000_000}, 400, "5000000 characters"),
        ({"prompt": "x" * 17_000_000}, 413, "16 MiB"),
        ({"max_tokens": 8192}, 400, "lower max_tokens to 8191"),
        ({"prompt": ""}, 400, "empty"),
        ({"prompt": []}, 400, "empty"),
        ({"prompt": None}, 400, "prompt: Field required"),
        ({"prompt": [49152]}, 400, "token id 49152"),
        ({"prompt": [-1]}, 400, "token id -1"),
        ({"prompt": [1.5]}, 400, "list of token ids"),
        ({"prompt": ["a", 1]}, 400, "list of those"),
        ({"temperature": -1}, 400, "temperature"),
        ({"temperature": "warm"}, 400, "temperature"),
        ({"temperature": float("nan")}, 400, "temperature"),
        ({"top_p": 1.5}, 400, "top_p"),
        ({"top_k": -2}, 400, "top_k"),
        ({"min_p": 2}, 400, "min_p"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"max_tokens": 10**30}, 400, "max_tokens"),
        ({"min_tokens": 17}, 400, "min_tokens"),
        ({"presence_penalty": 3}, 400, "presence_penalty"),
        ({"repetition_penalty": 0}, 400, "repetition_penalty"),
        ({"logit_bias": {"99999": 1}}, 400, "logit_bias"),
        ({"logit_bias": {"1": 101}}, 400, "logit_bias"),
        ({"logprobs": 21}, 400, "logprobs"),
        ({"stop": [""]}, 400, "stop string"),
        ({"stop": [1] * 2_000_000}, 400, "stop.0"),
        ({"logit_bias": dict.fromkeys(range(2000), 1)}, 400, "more than 1024 entries"),
        ({"cache_salt": "x" * 2000}, 400, "cache_salt"),
        ({"best_of": 2}, 400, "best_of is not supported, except as 1"),
        ({"temprature": 0}, 400, "Did you mean temperature?"),
        ({"n": 129}, 400, "n must be between 1 and 128"),
        ({"prompt": ["a"] * 9, "n": 128}, 400, "1152 choices"),
        ({"prompt": [[]] * 300_000}, 413, "brackets"),
        ({"prompt_logprobs": 21}, 400, "prompt_logprobs"),
        ({"truncate_prompt_tokens": 0}, 400, "truncate_prompt_tokens"),
        ({"allowed_token_ids": []}, 400, "allowed_token_ids"),
        ({"bad_words": [" "]}, 400, "bad word"),
        ({"prompt": "word " * 100_000}, 400, "500000 characters and over"),
    ],
)
def test_a_bad_request_names_its_cause(served, fields, status, cause, stream):
    body = json.dumps({"prompt": "Hi", "stream": stream} | fields)
    response = served.http.post("/v1/completions", content=body)
    assert response.status_code == status
    assert cause in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b'{"messages": [', "not valid JSON"),
        (b"", "not valid JSON"),
        (b"[" * 5000, "not valid JSON"),
        (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', "not valid JSON"),
        (b'{"messages": [{"role": "user", "content": "\xff"}]}', "not valid JSON"),
        (b"[]", "The body"),
        (b'{"messages": []}', "messages must not be empty"),
        (b'{"messages": [{"role": "king", "content": ""}]}', "messages.0.role"),
        (b'{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}', "only text"),
    ],
)
def test_a_malformed_chat_names_its_cause(served, body, cause):
    response = served.http.post("/v1/chat/completions", content=body)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]
