"""One question in each protocol, and replies in a form in which two of them can be compared.

That form keeps every field of every event. It leaves out only what may differ between two
undisturbed replies: times, the spelling of random ids, and where the text is cut into deltas.
"""

import json
import re
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import groupby

import httpx
from google.protobuf.json_format import MessageToDict

PATHS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}
_TOOL_NAME = "note"
_FIELD_RANKS = {"reasoning": 0, "content": 1}  # The calls follow these.
_ID_FIELDS = ("id", "call_id", "item_id")
_TIME_FIELDS = ("created", "created_at", "completed_at")


@dataclass(frozen=True)
class Question:
    """A chat, with what its reply may and must do. Responses and Messages have no `n`."""

    messages: list
    max_tokens: int
    sampling: dict = field(default_factory=dict)  # Every protocol has these under the same names.
    tool_schema: dict | None = None
    must_call: bool = False
    reply_schema: dict | None = None
    stop: str | None = None
    n: int = 1

    @property
    def protocols(self):
        return list(PATHS) if self.n == 1 else ["chat"]

    def body(self, protocol, **fields):
        write = {"chat": self._chat, "responses": self._responses, "messages": self._messages}
        return write[protocol]() | self.sampling | fields

    def _chat(self):
        body = {"messages": self.messages, "max_tokens": self.max_tokens, "n": self.n}
        if self.tool_schema:
            function = {"name": _TOOL_NAME, "parameters": self.tool_schema}
            body["tools"] = [{"type": "function", "function": function}]
            body["tool_choice"] = "required" if self.must_call else "auto"
        if self.reply_schema:
            named = {"name": "reply", "schema": self.reply_schema}
            body["response_format"] = {"type": "json_schema", "json_schema": named}
        if self.stop:
            body["stop"] = [self.stop]
        return body

    def _responses(self):
        body = {"input": self.messages, "max_output_tokens": self.max_tokens}
        if self.tool_schema:
            tool = {"type": "function", "name": _TOOL_NAME, "parameters": self.tool_schema}
            body["tools"] = [tool]
            body["tool_choice"] = "required" if self.must_call else "auto"
        if self.reply_schema:
            named = {"name": "reply", "schema": self.reply_schema}
            body["text"] = {"format": {"type": "json_schema", **named}}
        if self.stop:
            body["stop"] = [self.stop]
        return body

    def _messages(self):
        body = {"messages": self.messages, "max_tokens": self.max_tokens}
        if self.tool_schema:
            body["tools"] = [{"name": _TOOL_NAME, "input_schema": self.tool_schema}]
            body["tool_choice"] = {"type": "any" if self.must_call else "auto"}
        if self.reply_schema:
            body["output_config"] = {"format": {"type": "json_schema", "schema": self.reply_schema}}
        if self.stop:
            body["stop_sequences"] = [self.stop]
        return body

    def client_arguments(self):
        """Returns the arguments of the Python client's `generate`."""
        arguments = {"prompt": self.messages, "max_tokens": self.max_tokens, "n": self.n}
        arguments["request"] = {"return_parts": True}
        if self.tool_schema:
            tool = {"name": _TOOL_NAME, "parameters_json": json.dumps(self.tool_schema)}
            choice = "TOOL_CHOICE_REQUIRED" if self.must_call else "TOOL_CHOICE_AUTO"
            arguments["chat"] = {"tools": [tool], "tool_choice": choice}
        if self.reply_schema:
            arguments["structured_output"] = {"json_schema": json.dumps(self.reply_schema)}
        if self.stop:
            arguments["stop"] = [self.stop]
        return arguments | self.sampling


class HttpCall:
    """A question over HTTP. While one thread runs it, another may look at `events`."""

    def __init__(self, http, question, protocol, *, stream, **fields):
        self.protocol = protocol
        self.stream = stream
        self.events = []
        self._http = http
        self._body = question.body(protocol, stream=stream, **fields)
        if stream and protocol == "chat":
            self._body["stream_options"] = {"include_usage": True}

    def run(self):
        """Returns the reply in its comparable form. Any error raises httpx.HTTPError."""
        with self._http.stream("POST", PATHS[self.protocol], json=self._body) as response:
            if not (self.stream and response.is_success):
                response.read()
                return _without_chance(response.raise_for_status().json(), {})
            # httpx's own lines would also end at the separators that Unicode has.
            for event in _server_sent_events(response.iter_bytes()):
                if error := _error_in(event):
                    raise httpx.HTTPError(f"The stream ended with an error: {error}")
                self.events.append(event)
        return self.so_far()

    def so_far(self):
        join = {"chat": _join_chat, "responses": _join_responses, "messages": _join_messages}
        events = json.loads(json.dumps(list(self.events)))  # Joining changes them.
        return _without_chance(join[self.protocol](events), {})


class ClientCall:
    """A question through the Python client, with the same members as HttpCall."""

    protocol = "grpc"
    stream = True

    def __init__(self, client, question, **arguments):
        self.events = []
        self._client = client
        self._arguments = question.client_arguments() | arguments

    def run(self):
        for response in self._client.generate(**self._arguments):
            self.events.append(response)
        return self.so_far()

    def so_far(self):
        by_choice = defaultdict(list)
        for response in list(self.events):
            by_choice[response.index].append(response)
        choices = [_join_client_choice(by_choice[index]) for index in sorted(by_choice)]
        return _without_chance(choices, {})


def _server_sent_events(blocks):
    rest = b""
    for block in blocks:
        *events, rest = (rest + block).split(b"\n\n")
        for event in events:
            for data in re.findall(rb"(?m)^data: (.*)", event):
                yield {"done": True} if data == b"[DONE]" else json.loads(data)


def _error_in(event):
    if event.get("type") == "error":
        return event.get("error") or event["message"]
    return event.get("error") or event.get("response", {}).get("error")


def _join_runs(pieces):
    """Joins neighbouring (kind, value) pairs of one kind whose values are strings."""
    joined = []
    for (kind, is_text), run in groupby(pieces, lambda pair: (pair[0], isinstance(pair[1], str))):
        values = [value for _, value in run]
        joined += [[kind, "".join(values)]] if is_text else [[kind, value] for value in values]
    return joined


def _join_chat(chunks):
    """Choices may be interleaved in any way, so each has a list of its own."""
    pieces = defaultdict(list)
    envelopes = []
    for chunk in chunks:
        for choice in chunk.pop("choices", []):
            pieces[choice.pop("index")] += _chat_pieces(choice)
        if chunk not in envelopes:
            envelopes.append(chunk)
    choices = [_join_runs(_by_field(pieces[index])) for index in sorted(pieces)]
    return {"envelopes": envelopes, "choices": choices}


def _by_field(pieces):
    """Chat's fields have no order among them, and a chunk that catches up may add to several.

    So each field's pieces are put together. The role and the end keep their places.
    """
    ordered = []
    for is_boundary, run in groupby(pieces, lambda pair: pair[0] in ("role", "end")):
        run_pieces = list(run)
        if not is_boundary:
            run_pieces.sort(key=lambda pair: _FIELD_RANKS.get(pair[0], len(_FIELD_RANKS)))
        ordered += run_pieces
    return ordered


def _chat_pieces(choice):
    delta = choice.pop("delta")
    calls = delta.pop("tool_calls", None) or []
    delta.pop("reasoning_content", None)  # It is a second name for `reasoning`.
    pieces = [(name, delta[name]) for name in ("role", "reasoning", "content") if delta.get(name)]
    for call in calls:
        arguments = call["function"].pop("arguments", "")
        if call.get("id"):
            pieces.append(("call", call))
        if arguments:
            pieces.append((f"arguments {call['index']}", arguments))
    if choice["finish_reason"]:
        pieces.append(("end", choice))
    return pieces


def _join_responses(events):
    numbers = [event.pop("sequence_number") for event in events]
    assert numbers == list(range(len(events))), numbers
    pieces = []
    for event in events:
        delta = event.pop("delta", None)
        pieces.append((event, delta))
    return _join_runs(pieces)


def _join_messages(events):
    pieces = []
    for event in events:
        if event["type"] == "content_block_delta":
            (name,) = event["delta"].keys() - {"type"}
            text = event["delta"].pop(name)
            pieces.append((event, text))
        elif event["type"] != "ping":
            pieces.append((event, None))
    return _join_runs(pieces)


def _join_client_choice(responses):
    as_dicts = [MessageToDict(each, preserving_proto_field_name=True) for each in responses]
    parts = [item for each in as_dicts for part in each.get("parts", []) for item in part.items()]
    last = as_dicts[-1]
    return {
        "parts": _join_runs(parts),
        "token_ids": [token for response in responses for token in response.token_ids],
        "endings": [each["finish_reason"] for each in as_dicts if "finish_reason" in each],
        "stop_string": last.get("stop_string"),
        "usage": last.get("usage"),
    }


def _without_chance(value, numbers_by_id):
    """Drops times, and numbers the ids, so that an id that changes in mid-stream still shows."""
    if isinstance(value, list):
        return [_without_chance(item, numbers_by_id) for item in value]
    if not isinstance(value, dict):
        return value
    kept = {}
    for name, item in value.items():
        if name in _ID_FIELDS and isinstance(item, str):
            kept[name] = numbers_by_id.setdefault(item, len(numbers_by_id))
        elif name not in _TIME_FIELDS:
            kept[name] = _without_chance(item, numbers_by_id)
    return kept
