"""Plays the router to real workers, so that a test decides which worker does what."""

import itertools
import queue
import threading
from collections import defaultdict
from contextlib import suppress

import grpc

from kvrelay.proto.v1 import generation_pb2, worker_pb2, worker_pb2_grpc
from support.front import eventually

_ids = (f"request-{number}" for number in itertools.count())


def new_request(prompt, *, max_tokens=12, resumed=(), salt=""):
    """Returns a request whose every token depends on its seed, its penalties and earlier tokens."""
    sampling = generation_pb2.CheckedSampling(
        max_tokens=max_tokens,
        seed=7,
        temperature=1.2,
        top_p=1,
        frequency_penalty=0.3,
        repetition_penalty=1.2,
        logprobs=3,
    )
    return generation_pb2.Request(
        id=next(_ids), prompt=prompt, resumed=resumed, cache_salt=salt, sampling=sampling
    )


class Session:
    """A session with one worker, which keeps all that the worker reports."""

    def __init__(self, process):
        self.process = process
        self.address = process.address
        self._channel = grpc.insecure_channel(self.address)
        self._stub = worker_pb2_grpc.WorkerStub(self._channel)
        self.id = self._stub.Describe(worker_pb2.Empty()).id
        self.as_holder = worker_pb2.Holder(id=self.id, address=self.address)
        self.outputs = defaultdict(list)  # by request id
        self.reported = worker_pb2.Report()  # All reports are merged into this one.
        self._commands = queue.SimpleQueue()
        self.send(open=worker_pb2.Open(router_id="test", heartbeat_s=0.05))
        threading.Thread(target=self._read, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._commands.put(None)
        self._channel.close()

    def _read(self):
        with suppress(grpc.RpcError):
            for report in self._stub.Session(iter(self._commands.get, None)):
                for output in report.outputs:
                    self.outputs[output.request_id].append(output)
                self.reported.MergeFrom(report)

    def send(self, **command):
        self._commands.put(worker_pb2.Command(**command))

    def submit(self, request, **fields):
        self.send(submit=worker_pb2.Submit(request=request, **fields))

    def hand_off(self, request, receiver, **fields):
        receiver.submit(request, peer_id=self.id)
        eventually(lambda: request.id in receiver.reported.expecting)
        self.submit(request, peer_id=receiver.id, peer_address=receiver.address, **fields)

    def tokens(self, request):
        """Returns the request's tokens so far, with their logprobs."""
        return [output.token for output in self.outputs[request.id]]

    def reply(self, request):
        eventually(lambda: any(output.finish_reason for output in self.outputs[request.id]))
        return self.tokens(request)

    def generate(self, request, **fields):
        self.submit(request, **fields)
        return self.reply(request)

    def status(self):
        return self._stub.GetStatus(worker_pb2.Empty(), timeout=60)

    def computed(self):
        return self.status().prompt_tokens_computed

    def settle(self):
        """Waits until the worker holds no page for anything."""

        def is_idle():
            blocks = self.status().blocks
            return blocks.free + blocks.cached == blocks.total

        eventually(is_idle)
