"""--response-store-ttl, through OpenAI's SDK, with a real Redis and several gateways."""

import gzip
from types import SimpleNamespace

import openai
import pytest

from support.forks import forked
from support.front import Front, eventually
from support.processes import Services
from support.scripted import AGENT_REPLIES, save_agent_model

KEY = "key-of-alice"
OTHER_KEY = "key-of-bob"
TTL_S = 600
MAX_MODEL_LEN = 65536
QUESTION = "Where is it dry?"
ANSWER = "It is dry everywhere."
MISSING_ID = "resp_" + "0" * 32
TOOLS = [{"type": "function", "name": "weather", "parameters": {"type": "object"}}]
# Such a response runs for minutes, so a test ends it long before it would end by itself.
ENDLESS = {"input": QUESTION, "max_output_tokens": 60000, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Two gateways with the store and one without, as clients of the Responses API."""
    folder = save_agent_model(tmp_path_factory.mktemp("agent"), AGENT_REPLIES, MAX_MODEL_LEN)
    keys = ["--api-key", KEY, OTHER_KEY]
    with Services(launch=forked) as services:
        sizes = ["--kv-cache-tokens", MAX_MODEL_LEN + 1024]
        services.start_workers(["decode", folder, "--colocated", "--served-model-name=m", *sizes])
        router = services.start("router", "--grpc-port=0", *keys)
        assert router.address

        def start_gateway(*flags):
            return services.start("gateway", "--port=0", *keys, *flags)

        def responses_of(gateway, key=KEY):
            url = f"http://{gateway.address}/v1"
            client = openai.OpenAI(base_url=url, api_key=key, max_retries=0)
            return services.enter_context(client).responses

        first = start_gateway("--response-store-ttl", TTL_S)
        second = start_gateway("--response-store-ttl", TTL_S, "--router", router.address)
        plain = start_gateway()
        front = services.enter_context(Front(router.address, f"http://{first.address}", KEY))
        eventually(lambda: front.http.get("/ready").is_success)
        yield SimpleNamespace(
            first=responses_of(first),
            second=responses_of(second),
            stranger=responses_of(second, OTHER_KEY),
            plain=responses_of(plain),
            plain_process=plain,
            front=front,
            redis=services.redis.client,
        )


def respond(responses, stream=False, **fields):
    """Returns as soon as the response is seen to be complete, even if its stream is still open."""
    if not stream:
        return responses.create(model="m", tools=TOOLS, **fields)
    with responses.create(model="m", tools=TOOLS, stream=True, **fields) as events:
        return next(event.response for event in events if event.type == "response.completed")


def results_of(response):
    calls = [item for item in response.output if item.type == "function_call"]
    return [{"type": "function_call_output", "call_id": c.call_id, "output": "dry"} for c in calls]


def as_vercel_sends(response):
    """Vercel's AI SDK sends a reply's calls back in full, and its other items as references."""
    return [
        item if item.type == "function_call" else {"type": "item_reference", "id": item.id}
        for item in response.output
    ]


def record_keys(cluster):
    return set(cluster.redis.keys("kvrelay:response:*"))


def wait_for_status(responses, response_id, status):
    eventually(lambda: responses.retrieve(response_id).status == status)
    return responses.retrieve(response_id)


def refusal(call, *args, **fields):
    with pytest.raises(openai.APIStatusError) as caught:
        call(*args, **fields)
    return caught.value


@pytest.mark.parametrize("stream", [False, True])
def test_a_chain_through_several_gateways_has_the_prompts_of_a_stateless_loop(cluster, stream):
    items = [{"role": "user", "content": QUESTION}]
    new_items = items
    previous_id = None
    for responses in (cluster.first, cluster.second, cluster.first):
        stored = respond(responses, stream, input=new_items, previous_response_id=previous_id)
        stateless = respond(cluster.plain, input=items)
        assert stored.usage.input_tokens == stateless.usage.input_tokens
        assert stored.previous_response_id == previous_id
        assert cluster.second.retrieve(stored.id) == stored
        previous_id = stored.id
        new_items = results_of(stored)
        items = [*items, *stored.output, *new_items]
    assert stored.output_text == ANSWER
    assert stored.store is True


def test_a_chain_keeps_a_number_that_is_too_large_for_a_float(cluster):
    call = '{"type": "function_call", "call_id": "c", "name": "f", "arguments": {"most": 1e999}}'
    body = f'{{"input": [{{"role": "user", "content": "Hi"}}, {call}], "max_output_tokens": 1}}'
    first = cluster.front.http.post("/v1/responses", content=body).json()
    (listed,) = cluster.second.input_items.list(first["id"], limit=1).data
    assert listed.arguments == '{"most":Infinity}'  # This is what the first prompt had.


def test_instructions_are_not_inherited(cluster):
    with_them = respond(cluster.first, input=QUESTION, instructions="Be brief.")
    without = respond(cluster.first, input=QUESTION)
    counts = [
        cluster.second.input_tokens.count(model="m", input="And?", previous_response_id=first.id)
        for first in (with_them, without)
    ]
    assert with_them.usage.input_tokens > without.usage.input_tokens
    assert counts[0].input_tokens == counts[1].input_tokens > len(QUESTION)


def test_a_chain_goes_on_when_an_earlier_response_is_deleted(cluster):
    first = respond(cluster.first, input=QUESTION)
    second = respond(cluster.first, input=results_of(first), previous_response_id=first.id)
    cluster.second.delete(first.id)
    third = respond(cluster.second, input=results_of(second), previous_response_id=second.id)
    assert third.output_text == ANSWER
    assert refusal(cluster.first.retrieve, first.id).status_code == 404
    assert refusal(cluster.first.delete, first.id).status_code == 404
    error = refusal(respond, cluster.first, input="And?", previous_response_id=first.id)
    assert (error.status_code, error.code) == (404, "previous_response_not_found")


def test_a_reference_gives_the_prompt_that_its_item_gives(cluster):
    first = respond(cluster.first, stream=True, input=QUESTION)
    (question,) = cluster.second.input_items.list(first.id)
    by_reference = [{"id": question.id}, *as_vercel_sends(first), *results_of(first)]
    in_full = [{"role": "user", "content": QUESTION}, *first.output, *results_of(first)]
    referring = respond(cluster.second, input=by_reference)
    assert referring.usage.input_tokens == respond(cluster.plain, input=in_full).usage.input_tokens
    for unknown in ("msg_0", first.output[0].id + "9"):
        assert refusal(respond, cluster.first, input=[{"id": unknown}]).status_code == 404


def test_references_cannot_multiply_a_large_item(cluster):
    first = respond(cluster.first, input="x" * 20_000)
    (large,) = cluster.first.input_items.list(first.id)
    body = {"model": "m", "input": [{"id": large.id}] * 1000}
    assert cluster.front.http.post("/v1/responses", json=body).status_code == 413


def test_input_items_are_listed_in_pages_with_those_of_earlier_turns(cluster):
    first = respond(cluster.first, input=QUESTION, instructions="Be brief.")
    second = respond(cluster.first, input=results_of(first), previous_response_id=first.id)
    items = list(cluster.second.input_items.list(second.id, limit=2, order="asc"))
    types = ["message", "reasoning", "message", "function_call", "function_call_output"]
    assert [item.type for item in items] == types
    assert items[0].content[0].text == QUESTION
    assert items[2].content[0].text == first.output_text
    page = cluster.second.input_items.with_raw_response.list(second.id).http_response.json()
    openai.types.responses.ResponseItemList.model_validate(page)
    assert [item["id"] for item in page["data"]] == [item.id for item in reversed(items)]
    for name, value in [("limit", 0), ("limit", "x"), ("order", "up"), ("after", "msg_0")]:
        error = refusal(cluster.first.input_items.list, second.id, **{name: value})
        assert (error.status_code, error.param) == (400, name)


def test_another_key_gets_the_404_of_a_missing_id(cluster):
    mine = respond(cluster.first, input=QUESTION, background=True)
    mine = wait_for_status(cluster.first, mine.id, "completed")
    stranger = cluster.stranger
    for call in [
        stranger.retrieve,
        stranger.delete,
        stranger.cancel,
        stranger.input_items.list,
        lambda id: respond(stranger, input="And?", previous_response_id=id),
        lambda id: respond(stranger, input=[{"id": id.replace("resp_", "rs_") + "_0"}]),
    ]:
        hidden = refusal(call, mine.id)
        missing = refusal(call, MISSING_ID)
        assert hidden.status_code == 404
        assert hidden.response.text.replace(mine.id[5:], MISSING_ID[5:]) == missing.response.text
    assert cluster.second.retrieve(mine.id) == mine


def test_a_record_expires_and_holds_no_key(cluster):
    before = record_keys(cluster)
    respond(cluster.first, input=QUESTION)
    (name,) = record_keys(cluster) - before
    assert 0 < cluster.redis.ttl(name) <= TTL_S
    values = cluster.redis.hvals(name)
    plain = [gzip.decompress(value) if value[:2] == b"\x1f\x8b" else value for value in values]
    everything = b" ".join([name, *plain]).decode()
    assert QUESTION in everything
    assert KEY not in everything


def test_a_request_id_neither_names_nor_replaces_a_response(cluster):
    first = respond(cluster.first, input=QUESTION)
    chosen = first.id.removeprefix("resp_")
    second = respond(cluster.first, input="Other", extra_headers={"x-request-id": chosen})
    assert chosen not in second.id
    assert cluster.first.retrieve(first.id) == first


def test_nothing_is_stored_unless_both_sides_want_it(cluster):
    before = record_keys(cluster)
    assert respond(cluster.first, input=QUESTION, store=False).store is False
    assert respond(cluster.plain, input=QUESTION, store=True).store is False
    assert record_keys(cluster) <= before


def test_a_refused_or_abandoned_response_leaves_no_record(cluster):
    before = record_keys(cluster)
    for background in (False, True):
        error = refusal(cluster.first.create, model="other", input="Hi", background=background)
        assert error.status_code == 404
    with cluster.first.create(model="m", stream=True, **ENDLESS) as events:
        running = next(events).response
        assert cluster.second.retrieve(running.id).status == "in_progress"
        assert "background" in refusal(cluster.second.cancel, running.id).message
    eventually(lambda: record_keys(cluster) <= before)


def test_without_the_flag_errors_name_it(cluster):
    plain = cluster.plain
    errors = [
        refusal(respond, plain, input="Hi", previous_response_id=MISSING_ID),
        refusal(respond, plain, input="Hi", background=True),
        refusal(respond, plain, input=[{"id": "msg_1"}, {"role": "user", "content": "And?"}]),
        refusal(plain.input_tokens.count, input="Hi", previous_response_id=MISSING_ID),
    ]
    for call in (plain.retrieve, plain.delete, plain.cancel, plain.input_items.list):
        errors.append(refusal(call, MISSING_ID))
    for error in errors:
        assert error.status_code == 400
        assert "--response-store-ttl" in error.message


def test_without_the_flag_a_tool_loop_with_references_finishes_with_a_warning(cluster):
    items = [{"role": "user", "content": QUESTION}]
    for _ in AGENT_REPLIES:
        response = respond(cluster.plain, input=items)
        items += [*as_vercel_sends(response), *results_of(response)]
    assert response.output_text == ANSWER
    cluster.plain_process.expect("by item_reference")


def test_a_background_response_equals_one_that_is_waited_for(cluster):
    queued = respond(cluster.first, input=QUESTION, background=True)
    assert (queued.status, queued.background, queued.model) == ("queued", True, "m")
    done = wait_for_status(cluster.second, queued.id, "completed")
    waited_for = respond(cluster.plain, input=QUESTION)
    assert done.output_text == waited_for.output_text
    assert done.output[-1].arguments == waited_for.output[-1].arguments
    assert done.usage.total_tokens == waited_for.usage.total_tokens
    assert cluster.second.cancel(done.id) == done
    assert refusal(respond, cluster.first, input="Hi", background=True, store=False).param


def test_a_background_stream_is_queued_first_and_ends_with_what_is_stored(cluster):
    with cluster.first.stream(model="m", input=QUESTION, background=True) as stream:
        events = list(stream)
    stages = [(event.type, event.response.status) for event in events[:3]]
    assert stages == [
        ("response.created", "queued"),
        ("response.queued", "queued"),
        ("response.in_progress", "in_progress"),
    ]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    final = events[-1].response
    stored = cluster.second.retrieve(final.id)
    assert (stored.status, stored.output_text) == ("completed", final.output_text)
    error = refusal(cluster.second.retrieve, final.id, stream=True, starting_after=2)
    assert (error.status_code, error.param) == (400, "stream")


@pytest.mark.parametrize("action", ["cancel", "delete"])
def test_another_gateway_stops_a_background_response_whose_client_has_left(cluster, action):
    with cluster.first.create(model="m", background=True, stream=True, **ENDLESS) as events:
        response_id = next(events).response.id
    wait_for_status(cluster.second, response_id, "in_progress")
    eventually(lambda: cluster.front.worker("decode")["running"] == 1)
    error = refusal(respond, cluster.second, input="And?", previous_response_id=response_id)
    assert "has not finished" in error.message

    getattr(cluster.second, action)(response_id)
    cluster.front.settle()
    if action == "cancel":
        assert cluster.first.retrieve(response_id).status == "cancelled"
    else:
        assert refusal(cluster.first.retrieve, response_id).status_code == 404


def test_a_background_stream_ends_when_it_is_cancelled(cluster):
    with cluster.first.create(model="m", background=True, stream=True, **ENDLESS) as events:
        assert cluster.second.cancel(next(events).response.id).status == "cancelled"
        *_, last = events
    assert last.response.status == "cancelled"
