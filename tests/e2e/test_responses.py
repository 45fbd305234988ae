"""The Responses API through OpenAI's SDK, against a real cluster."""

import json

import openai
import pytest

WEATHER = {
    "type": "function",
    "name": "weather",
    "description": "Tells the weather.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
}


@pytest.fixture
def sdk(agent):
    with openai.OpenAI(base_url=f"{agent.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def respond(sdk, stream, **fields):
    if not stream:
        return sdk.responses.create(model="m", **fields)
    with sdk.responses.stream(model="m", **fields) as events:
        return events.get_final_response()


@pytest.mark.parametrize("stream", [False, True])
def test_the_sdk_finishes_a_tool_loop(sdk, stream):
    items = [{"role": "user", "content": "Where is it dry?"}]
    cities = []
    for _ in range(3):
        response = respond(sdk, stream, input=items, tools=[WEATHER, {"type": "web_search"}])
        assert response.status == "completed"
        items += response.output
        for call in response.output:
            if call.type == "function_call":
                cities.append(json.loads(call.arguments)["city"])
                result = {"type": "function_call_output", "call_id": call.call_id, "output": "dry"}
                items.append(result)
    assert cities == ["Zürich", "Bern", "Basel"]
    assert response.output_text == "It is dry everywhere."
    assert response.output[0].content[0].text == "That is all."
