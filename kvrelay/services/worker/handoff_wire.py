"""Translates between the handoff's messages and those of worker.proto."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import assert_never

from kvrelay.engine.cache.pages import PageRef
from kvrelay.kvtransfer import messages
from kvrelay.kvtransfer.nixl.agent import Region, RemoteEndpoint
from kvrelay.kvtransfer.paths import Choice, GpuAccess, KvPath
from kvrelay.kvtransfer.staging import messages as staging
from kvrelay.kvtransfer.staging.fragments import Fragment
from kvrelay.proto.v1 import worker_pb2
from kvrelay.services.worker.wire import decode_token, encode_token


def encode_to_receiver(message: messages.ToReceiver) -> worker_pb2.ToReceiver:
    encoded = worker_pb2.ToReceiver(request_id=message.request_id)
    match message:
        case messages.Reserve():
            encoded.reserve.SetInParent()
        case messages.Offer():
            for positions in message.positions:
                encoded.offer.groups.add(positions=positions)
        case messages.Pushed():
            encoded.pushed_bytes = message.size_bytes
        case messages.Commit():
            encoded.commit.token.CopyFrom(encode_token(message.token))
            encoded.commit.cached_tokens = message.cached_tokens
            encoded.commit.is_mixed = message.is_mixed
        case messages.Delivered():
            encoded.delivered.CopyFrom(
                worker_pb2.Delivered(num_pages=message.num_pages, mixed=message.mixed)
            )
        case messages.Drained():
            encoded.drained.SetInParent()
        case messages.Failed():
            encoded.failed.SetInParent()
        case _:
            assert_never(message)
    return encoded


def encode_staging_to_receiver(message: staging.ToReceiver) -> worker_pb2.ToReceiver:
    if isinstance(message, staging.Borrow):
        return worker_pb2.ToReceiver(request_id=message.request_id, borrow=message.number)
    filled = worker_pb2.Filled(number=message.number, **vars(message.fragment))
    return worker_pb2.ToReceiver(filled=filled)


def decode_to_receiver(message: worker_pb2.ToReceiver) -> messages.ToReceiver | staging.ToReceiver:
    match kind := message.WhichOneof("kind"):
        case "reserve":
            return messages.Reserve(message.request_id)
        case "offer":
            positions = tuple(tuple(group.positions) for group in message.offer.groups)
            return messages.Offer(message.request_id, positions)
        case "pushed_bytes":
            return messages.Pushed(message.request_id, message.pushed_bytes)
        case "commit":
            commit = message.commit
            token = decode_token(commit.token)
            return messages.Commit(message.request_id, token, commit.cached_tokens, commit.is_mixed)
        case "delivered":
            delivered = message.delivered
            return messages.Delivered(message.request_id, delivered.num_pages, (*delivered.mixed,))
        case "drained":
            return messages.Drained(message.request_id)
        case "failed":
            return messages.Failed(message.request_id)
        case "borrow":
            return staging.Borrow(message.request_id, message.borrow)
        case "filled":
            filled = message.filled
            fragment = Fragment(filled.group, tuple(filled.pages), filled.offset, filled.head_bytes)
            return staging.Filled(filled.number, fragment)
    raise ValueError(f"unexpected handoff message: {kind}")


def encode_to_sender(message: messages.ToSender) -> worker_pb2.ToSender:
    if isinstance(message, messages.Abort):
        return worker_pb2.ToSender(request_id=message.request_id, abort=worker_pb2.Empty())
    grant = worker_pb2.Grant(
        groups=[ref.group for ref in message.pages],
        table_indices=[ref.table_index for ref in message.pages],
        pages=[ref.page for ref in message.pages],
    )
    return worker_pb2.ToSender(request_id=message.request_id, grant=grant)


def encode_staging_to_sender(message: staging.ToSender) -> worker_pb2.ToSender:
    if isinstance(message, staging.Stored):
        return worker_pb2.ToSender(stored=message.number)
    return worker_pb2.ToSender(loan=worker_pb2.Loan(number=message.number, slot=message.slot))


def decode_to_sender(message: worker_pb2.ToSender) -> messages.ToSender | staging.ToSender:
    match kind := message.WhichOneof("kind"):
        case "grant":
            grant = message.grant
            pages = tuple(map(PageRef, grant.groups, grant.table_indices, grant.pages))
            return messages.Grant(message.request_id, pages)
        case "abort":
            return messages.Abort(message.request_id)
        case "loan":
            return staging.Loan(message.loan.number, message.loan.slot)
        case "stored":
            return staging.Stored(message.stored)
    raise ValueError(f"unexpected handoff message: {kind}")


def encode_gpu_access(access: GpuAccess | None) -> worker_pb2.GpuAccess | None:
    return worker_pb2.GpuAccess(**asdict(access)) if access else None


def decode_gpu_access(hello: worker_pb2.Hello) -> GpuAccess | None:
    if not hello.HasField("gpu_access"):
        return None
    access = hello.gpu_access
    return GpuAccess(
        why_unregistrable=access.why_unregistrable,
        why_no_rdma=access.why_no_rdma,
        why_no_ipc=access.why_no_ipc,
        process_table=access.process_table,
        gpus=tuple(access.gpus),
    )


def encode_welcome(choice: Choice, endpoints: Sequence[RemoteEndpoint]) -> worker_pb2.ToSender:
    message = worker_pb2.ToSender()
    message.welcome.staged = choice.path is KvPath.STAGED
    message.welcome.path_reason = choice.reason
    for endpoint in endpoints:
        regions = [worker_pb2.Region(**asdict(region)) for region in endpoint.regions]
        message.welcome.ranks.add(
            name=endpoint.name, nixl_metadata=endpoint.metadata, regions=regions
        )
    return message


def decode_welcome(welcome: worker_pb2.Welcome) -> tuple[Choice, list[RemoteEndpoint]]:
    choice = Choice(KvPath.STAGED if welcome.staged else KvPath.DIRECT, welcome.path_reason)
    endpoints = [
        RemoteEndpoint(rank.name, rank.nixl_metadata, tuple(map(_decode_region, rank.regions)))
        for rank in welcome.ranks
    ]
    return choice, endpoints


def _decode_region(region: worker_pb2.Region) -> Region:
    gpu = region.gpu if region.HasField("gpu") else None
    return Region(region.address, region.page_bytes, region.pages, gpu)


def process_table() -> str:
    """Returns a name that two processes share if a pid means the same to both.

    The name is empty if the kernel will not say.
    """
    try:
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        pid_namespace = Path("/proc/self/ns/pid").readlink()
    except OSError:
        return ""
    return f"{boot_id} {pid_namespace}"


def exit_scope() -> str:
    """Returns a name that two processes share if the exit of one ends its writes to the other.

    They must share the network as well as the process table. The kernel goes on sending a dead
    process's bytes, so over a link that is down for a while they may arrive minutes late.
    """
    table = process_table()
    return table and f"{table} {Path('/proc/self/ns/net').readlink()}"
