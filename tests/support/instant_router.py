"""A router with no model, which makes replies of any size at once, behind a real gateway."""

import queue
import secrets
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import httpx

from kvrelay.proto.v1 import feed_pb2, feed_pb2_grpc, inference_pb2, inference_pb2_grpc
from kvrelay.services.runtime.streams import FEED_KEY, RECEIPT, ROUTER_ERROR_TRAILER
from support.processes import KVRELAY, Process

_OUTPUT_TOKENS = 256  # the most that the real router puts in one message


def spelling(token_id):
    return f" t{token_id}é"


def _logprob(token_id, rank):
    token_bytes = spelling(token_id).encode()
    return {"token_id": token_id, "token_bytes": token_bytes, "logprob": -rank / 4, "rank": rank}


def _token_logprobs(token_id, top_count):
    top = [_logprob(token_id + offset, rank=offset + 1) for offset in range(top_count)]
    return inference_pb2.TokenLogprobs(sampled=_logprob(token_id, rank=1), top=top)


def _outputs(request):
    """Yields the reply in large outputs, the same for each choice."""
    sampling = request.sampling
    prompt = request.prompts.prompts[0].token_ids.ids if request.prompts.prompts else []
    logprobs = []
    if sampling.HasField("logprobs"):
        logprobs = [_token_logprobs(token, sampling.logprobs) for token in range(_OUTPUT_TOKENS)]
    for start in range(0, sampling.max_tokens, _OUTPUT_TOKENS):
        count = min(_OUTPUT_TOKENS, sampling.max_tokens - start)
        output = inference_pb2.GenerateResponse(
            text="".join(map(spelling, range(count))),
            token_ids=range(count),
            logprobs=logprobs[:count],
            usage={"prompt_tokens": len(prompt), "completion_tokens": start + count},
        )
        if start == 0:
            _add_first_fields(request, prompt, output)
        if start + count == sampling.max_tokens:
            output.finish_reason = inference_pb2.FINISH_REASON_LENGTH
        for index in range(sampling.n or 1):
            output.index = index
            yield output


def _add_first_fields(request, prompt, output):
    output.model = "instant"
    if request.sampling.HasField("prompt_logprobs"):
        top_count = request.sampling.prompt_logprobs
        by_token = {token: _token_logprobs(token, top_count) for token in set(prompt)}
        output.prompt_logprobs.extend(by_token[token] for token in prompt)
    if request.echo:
        output.prompt_text = "".join(map(spelling, prompt))


class InstantRouter(inference_pb2_grpc.InferenceServicer, feed_pb2_grpc.FeedServicer):
    """A reply's token ids are 0, 1, ... 255, 0, 1, ... A text has one token for each character.

    Three model names are special. "slow" waits for `answering`, "overloaded" is refused, and
    "failing" fails after its first output.
    """

    def __init__(self):
        self.answering = threading.Event()
        self.answering.set()
        self.calls = 0
        self.last_authorization = None
        self._feeds = {}

    def Follow(self, credits, context):
        name = secrets.token_hex(8)
        batches = queue.SimpleQueue()
        self._feeds[name] = batches
        context.add_callback(lambda: batches.put(None))
        yield feed_pb2.Batch(name=name)
        yield from iter(batches.get, None)

    def Generate(self, request, context):
        self.calls += 1
        metadata = dict(context.invocation_metadata())
        self.last_authorization = metadata.get("authorization")
        if RECEIPT in metadata.items():
            context.send_initial_metadata([RECEIPT])
        if request.model == "slow":
            self.answering.wait()
        if request.model == "overloaded":
            context.set_trailing_metadata([("retry-after", "1")])
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "The queue is full.")
        for output in _outputs(request):
            yield output
            if FEED_KEY in metadata:
                self._point_back_to_call(metadata[FEED_KEY])
            if request.model == "failing":
                context.set_trailing_metadata([(ROUTER_ERROR_TRAILER, "1")])
                context.abort(grpc.StatusCode.UNAVAILABLE, "The worker was lost.")

    def _point_back_to_call(self, feed_header):
        """Says that what follows comes on the call, as the real router does for a large output."""
        name, stream_id = feed_header.split()
        self._feeds[name].put(feed_pb2.Batch(entries=[{"stream_id": int(stream_id)}]))

    def Tokenize(self, request, context):
        return inference_pb2.TokenizeResponse(
            token_ids=map(ord, request.text),
            spellings=list(request.text) if request.return_spellings else [],
            max_model_len=4096,
        )

    def Detokenize(self, request, context):
        return inference_pb2.DetokenizeResponse(text="".join(map(chr, request.token_ids)))


class InstantGateway(ExitStack):
    """A gateway process in front of an InstantRouter that runs in this process.

    A test that does not measure its memory can have `launch` fork it.
    """

    def __init__(self, *flags, command=KVRELAY, launch=subprocess.Popen, env=None):
        super().__init__()
        self.router = InstantRouter()
        self._start_server(port=0)
        arguments = ["gateway", "--port", 0, "--router", f"127.0.0.1:{self._port}", *flags]
        self.process = self.enter_context(Process([*command, *arguments], env=env, launch=launch))
        self.pid = self.process.popen.pid
        self.url = f"http://{self.process.address}"
        self.http = self.enter_context(httpx.Client(base_url=self.url, timeout=120))

    def replace_router(self):
        """Cuts off the router's calls, and starts a new router at the same address."""
        self._server.stop(None)
        self.router.answering.set()
        self._server.wait_for_termination()
        self.router = InstantRouter()
        self._start_server(self._port)

    def _start_server(self, port):
        options = [("grpc.max_receive_message_length", -1), ("grpc.http2.max_ping_strikes", 0)]
        self._server = grpc.server(ThreadPoolExecutor(256), options=options)
        inference_pb2_grpc.add_InferenceServicer_to_server(self.router, self._server)
        feed_pb2_grpc.add_FeedServicer_to_server(self.router, self._server)
        self._port = self._server.add_insecure_port(f"127.0.0.1:{port}")
        self._server.start()
        self.callback(self._server.stop, None)
        self.callback(self.router.answering.set)
