"""Between the handoff's messages and the worker protocol."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import assert_never

from kvrelay.engine.cache.kv_cache import PageRef
from kvrelay.kvtransfer import messages
from kvrelay.kvtransfer.nixl.agent import Region, RemoteEndpoint
from kvrelay.proto.v1 import worker_pb2
from kvrelay.services.worker.wire import decode_token, encode_token


def encode_to_receiver(message: messages.ToReceiver) -> worker_pb2.ToReceiver:
    encoded = worker_pb2.ToReceiver(request_id=message.request_id)
    match message:
        case messages.Reserve():
            encoded.reserve.SetInParent()
        case messages.Pushed():
            encoded.pushed_bytes = message.size_bytes
        case messages.Commit():
            encoded.commit.token.CopyFrom(encode_token(message.token))
            encoded.commit.cached_tokens = message.cached_tokens
        case messages.Drained():
            encoded.drained.SetInParent()
        case messages.Failed():
            encoded.failed.SetInParent()
        case _:
            assert_never(message)
    return encoded


def decode_to_receiver(message: worker_pb2.ToReceiver) -> messages.ToReceiver:
    match kind := message.WhichOneof("kind"):
        case "reserve":
            return messages.Reserve(message.request_id)
        case "pushed_bytes":
            return messages.Pushed(message.request_id, message.pushed_bytes)
        case "commit":
            token = decode_token(message.commit.token)
            return messages.Commit(message.request_id, token, message.commit.cached_tokens)
        case "drained":
            return messages.Drained(message.request_id)
        case "failed":
            return messages.Failed(message.request_id)
    raise ValueError(f"unexpected handoff message: {kind}")


def encode_to_sender(message: messages.ToSender) -> worker_pb2.ToSender:
    if isinstance(message, messages.Abort):
        return worker_pb2.ToSender(request_id=message.request_id, abort=worker_pb2.Empty())
    grant = worker_pb2.Grant(
        groups=[slot.group for slot in message.slots],
        places=[slot.place for slot in message.slots],
        pages=[slot.page for slot in message.slots],
    )
    return worker_pb2.ToSender(request_id=message.request_id, grant=grant)


def decode_to_sender(message: worker_pb2.ToSender) -> messages.ToSender:
    if message.HasField("abort"):
        return messages.Abort(message.request_id)
    grant = message.grant
    return messages.Grant(
        message.request_id, tuple(map(PageRef, grant.groups, grant.places, grant.pages))
    )


def encode_welcome(endpoints: Sequence[RemoteEndpoint]) -> worker_pb2.ToSender:
    message = worker_pb2.ToSender()
    for endpoint in endpoints:
        regions = [worker_pb2.Region(**asdict(region)) for region in endpoint.regions]
        message.welcome.ranks.add(
            name=endpoint.name, nixl_metadata=endpoint.metadata, regions=regions
        )
    return message


def decode_welcome(welcome: worker_pb2.Welcome) -> list[RemoteEndpoint]:
    def region(sent: worker_pb2.Region) -> Region:
        gpu = sent.gpu if sent.HasField("gpu") else None
        return Region(sent.address, sent.page_bytes, sent.pages, gpu)

    return [
        RemoteEndpoint(r.name, r.nixl_metadata, tuple(map(region, r.regions)))
        for r in welcome.ranks
    ]
