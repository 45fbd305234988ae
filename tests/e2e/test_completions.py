"""Several choices, echo, tokenizing, and the routes and headers around a reply."""

import json
import socket
import subprocess

import numpy as np
import openai
import pytest
import torch

from kvrelay.proto.v1.inference_pb2 import FINISH_REASON_ABORT
from support.forked_children import WITH_FORKED_CHILDREN
from support.forks import forked
from support.front import eventually
from support.processes import KVRELAY, Served
from support.scripted import REMARK, THOUGHT
from support.tiny import load_oracle, random_ids

SAMPLED = {"model": "m", "max_tokens": 20, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def exact(tiny):
    """A float32 model that transformers can check, with flags that change the API's defaults."""
    flags = ["--dtype", "float32", "--disaggregate", "always", "--kv-cache-tokens", 2048]
    flags += ["--max-queued-requests", 4, "--allow-control-tokens", "--root-path", "/proxied"]
    flags += ["--override-generation-config", '{"max_new_tokens": 3, "temperature": 0}']
    flags += ["--served-model-name", "m"]
    with Served(tiny("llama"), *flags, command=WITH_FORKED_CHILDREN, launch=forked) as cluster:
        yield cluster


def complete(cluster, **body):
    return cluster.http.post("/v1/completions", json=body).raise_for_status().json()


def test_each_choice_of_a_batch_is_the_reply_that_it_would_be_alone(scripted):
    create = scripted.sdk.completions.create
    prompts = ["ab", "cde"]
    alone = [
        create(prompt=prompt, seed=seed, **SAMPLED).choices[0].text
        for prompt in prompts
        for seed in (5, 6)
    ]
    whole = create(prompt=prompts, n=2, seed=5, **SAMPLED)
    assert [(choice.index, choice.text) for choice in whole.choices] == list(enumerate(alone))
    assert len(set(alone)) == 4
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (5, 80)

    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = create(
        prompt=prompts, n=2, seed=5, stream=True, stream_options=options, **SAMPLED
    )
    for index, text in enumerate(alone):
        own = [chunk for chunk in chunks if chunk.choices[0].index == index]
        assert "".join(chunk.choices[0].text for chunk in own) == text
        counts = [chunk.usage.completion_tokens for chunk in own]
        assert counts == sorted({*counts, 20})
    assert last.usage == whole.usage


def test_further_choices_find_their_prompt_in_the_cache(scripted):
    responses = scripted.client.generate(random_ids(70, seed=1), n=3, max_tokens=1)
    cached = sorted((response.index, response.usage.cached_tokens) for response in responses)
    assert cached == [(0, 0), (1, 64), (2, 64)]


def test_a_batch_may_be_larger_than_the_queue(exact):
    assert len(complete(exact, prompt=[[5]] * 30, max_tokens=1)["choices"]) == 30


def test_leaving_or_aborting_ends_every_choice(scripted):
    options = {"n": 4, "max_tokens": 4000, "ignore_eos": True}
    stream = scripted.client.generate("Go", request_id="many", **options)
    next(stream)
    assert scripted.client.abort("many")
    aborted = [last.index for last in stream if last.finish_reason == FINISH_REASON_ABORT]
    assert sorted(aborted) == [0, 1, 2, 3]
    stream = scripted.client.generate("Go", **options)
    next(stream)
    stream.close()
    eventually(lambda: not scripted.counts()["open"])
    scripted.settle()


def test_echo_gives_the_prompts_logprobs_after_a_handoff_and_a_cache_hit(exact, tiny):
    prompt = random_ids(300, seed=0)  # It is computed in two chunks.
    logprobs = load_oracle(tiny("llama"))(torch.tensor([prompt])).logits[0].log_softmax(-1)
    expected = [logprobs[at, token].item() for at, token in enumerate(prompt[1:])]
    before = exact.worker("decode")["transfer"]["bytes_received"]
    request = {"prompt": prompt, "echo": True, "logprobs": 1, "return_tokens_as_token_ids": True}
    cold = complete(exact, **request, max_tokens=0)["choices"][0]
    warm = complete(exact, **request, max_tokens=2)["choices"][0]
    assert exact.worker("decode")["transfer"]["bytes_received"] > before
    assert cold["logprobs"]["tokens"] == [f"token_id:{token}" for token in prompt]
    first, *values = cold["logprobs"]["token_logprobs"]
    np.testing.assert_allclose(values, expected, atol=1e-3)
    assert warm["logprobs"]["token_logprobs"][:-2] == [first, *values] and first is None
    assert warm["text"].startswith(cold["text"])

    (choice,) = complete(exact, prompt=prompt, prompt_logprobs=1, max_tokens=1)["choices"]
    own = choice["prompt_logprobs"][7][str(prompt[7])]
    assert own["rank"] == 1 + (logprobs[6] > expected[6]).sum()
    assert str(logprobs[6].argmax().item()) in choice["prompt_logprobs"][7]


def test_an_echoed_stream_has_offsets_into_its_text(scripted):
    request = {"prompt": "é <think>", "echo": True, "logprobs": 0, "stream": True, "model": "m"}
    chunks = scripted.sdk.completions.create(**request, max_tokens=2)
    choices = [chunk.choices[0] for chunk in chunks]
    assert "".join(choice.text for choice in choices) == f"é <think>{THOUGHT}"
    offsets = [offset for choice in choices for offset in choice.logprobs.text_offset]
    assert offsets == [0, 1, 1, 2, 9, 15]


def test_the_reason_for_a_stop_and_a_truncated_prompt_are_reported(scripted):
    fields = {"truncate_prompt_tokens": 1, "return_token_ids": True, "stop": "weather"}
    (choice,) = complete(scripted, prompt="x" * 9000 + "<think>", **fields)["choices"]
    assert (choice["text"], choice["stop_reason"]) == ("I need the ", "weather")
    assert len(choice["prompt_token_ids"]) == 1


@pytest.mark.parametrize(
    ("path", "kind", "body"),
    [
        ("/v1/completions", "CompletionRequest", {"prompt": "a"}),
        ("/v1/chat/completions", "ChatRequest", {"messages": [{"role": "user", "content": None}]}),
    ],
)
def test_every_optional_field_may_be_null_and_unknown_ones_are_ignored(scripted, path, kind, body):
    fields = scripted.http.get("/openapi.json").json()["components"]["schemas"][kind]["properties"]
    assert len(fields) > 30
    response = scripted.http.post(path, json=dict.fromkeys(fields) | body | {"chat_id": 1})
    assert response.status_code == 200
    eventually(lambda: "unknown field 'chat_id'" in scripted.process.output)


def test_the_servers_defaults_apply_unless_the_request_has_its_own(exact):
    def chat(**fields):
        body = {"messages": [{"role": "user", "content": "a"}], "return_token_ids": True} | fields
        return exact.http.post("/v1/chat/completions", json=body).json()["choices"][0]["token_ids"]

    assert chat() == chat(max_tokens=3, temperature=0) != chat(temperature=2, seed=0)


def test_a_flag_lets_users_spell_control_tokens(exact):
    body = {
        "messages": [{"role": "developer", "content": ""}, {"role": "user", "content": "<|end|>"}]
    }
    reply = exact.http.post("/tokenize", json=body | {"return_token_strs": True}).json()
    assert reply["token_strs"].count("<|end|>") == 3
    assert reply["token_strs"][:7] == ["<|start|>", *"system"]
    assert (reply["count"], reply["max_model_len"]) == (len(reply["tokens"]), 1024)
    assert exact.http.post("/detokenize", json={"tokens": [300]}).status_code == 400
    assert exact.http.get("/proxied/openapi.json").json()["servers"] == [{"url": "/proxied"}]


def test_errors_have_openais_codes(scripted):
    with pytest.raises(openai.BadRequestError) as failure:
        scripted.sdk.completions.create(model="m", prompt="x" * 5000)
    assert (failure.value.code, failure.value.param) == ("context_length_exceeded", "prompt")
    assert failure.value.request_id
    with pytest.raises(openai.NotFoundError) as failure:
        scripted.sdk.completions.create(model="other", prompt="x")
    assert failure.value.code == "model_not_found"


def test_aliases_request_ids(scripted):
    assert [model.id for model in scripted.sdk.models.list()] == ["m", "alias"]
    assert scripted.sdk.models.retrieve("alias").root == "m"
    headers = {"X-Request-Id": "mine"}
    body = {"model": "alias", "prompt": "a"}
    response = scripted.http.post("/v1/completions", content=json.dumps(body), headers=headers)
    assert (response.json()["id"], response.json()["model"]) == ("cmpl-mine", "alias")
    assert response.headers["x-request-id"] == "mine"


def test_the_terminal_chat_answers_each_line(scripted):
    def chat(*flags, typed=""):
        command = [*KVRELAY, "chat", "--url", f"{scripted.url}/v1", *flags]
        return subprocess.run(command, input=typed, capture_output=True, text=True, timeout=120)

    talk = chat("--max-tokens", "6", typed="Hi\n\n/clear\nAgain\n")
    assert (talk.stdout, talk.stderr) == (f"{REMARK}\n" * 2, f"{THOUGHT}\n" * 2)
    refused = chat("--model", "other", "-q", "Hi")
    assert refused.returncode == 1
    assert "answered 404: The model 'other' does not exist" in refused.stderr


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("fields", [{"n": 0}, {"n": -1}, {"prompt": []}], ids=str)
def test_a_request_for_no_choice_is_refused(scripted, fields, stream):
    body = {"prompt": "a", "stream": stream} | fields
    assert scripted.http.post("/v1/completions", json=body).status_code == 400


def test_a_large_reply_to_an_http_1_0_client_is_not_chunked(scripted):
    body = json.dumps({"prompt": "a", "max_tokens": 100, "ignore_eos": True, "logprobs": 20})
    with socket.create_connection(("127.0.0.1", scripted.http.base_url.port)) as connection:
        head = f"POST /v1/completions HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        headers, _, reply = connection.makefile("rb").read().partition(b"\r\n\r\n")
    assert b"content-length: %d" % len(reply) in headers
    assert json.loads(reply)["usage"]["completion_tokens"] == 100
