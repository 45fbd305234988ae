"""Thousands of HTTP clients at once, over plain sockets, and what they cost a process."""

import asyncio
import json
import re
import socket
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import httptools


class Answer(NamedTuple):
    status: int
    headers: dict
    body: bytes


class _Reader:
    """Parses one response."""

    def __init__(self):
        self.parser = httptools.HttpResponseParser(self)
        self.headers = {}
        self.chunks = []
        self.answer = None

    def on_header(self, name, value):
        self.headers[name.decode().lower()] = value.decode()

    def on_body(self, chunk):
        self.chunks.append(chunk)

    def on_message_complete(self):
        self.answer = Answer(self.parser.get_status_code(), self.headers, b"".join(self.chunks))

    def feed(self, data):
        if not data:
            raise ConnectionError("closed before a whole response")
        self.parser.feed_data(data)


def address_of(url):
    parts = urlsplit(url)
    return parts.hostname, parts.port


def head(path, length):
    return f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {length}\r\n\r\n".encode()


def post(path, body):
    encoded = json.dumps(body, separators=(",", ":")).encode()
    return head(path, len(encoded)) + encoded


def get(path):
    return f"GET {path} HTTP/1.1\r\nhost: localhost\r\n\r\n".encode()


def connect(url, sent=b""):
    client = socket.create_connection(address_of(url), timeout=120)
    client.sendall(sent)
    return client


def read_answer(client):
    reader = _Reader()
    while not reader.answer:
        reader.feed(client.recv(1 << 20))
    return reader.answer


def all_at_once(url, requests, on_answer=lambda: None):
    """Returns the answers. Each request has a connection of its own, and is never sent again."""

    async def ask(request):
        incoming, outgoing = await asyncio.open_connection(*address_of(url))
        try:
            outgoing.write(request)
            reader = _Reader()
            while not reader.answer:
                reader.feed(await incoming.read(1 << 20))
            on_answer()
            return reader.answer
        finally:
            outgoing.close()

    async def ask_all():
        async with asyncio.timeout(300):
            return await asyncio.gather(*map(ask, requests))

    return asyncio.run(ask_all())


def peak_mib(pid):
    """Returns the most memory that the process has held. An ended one raises ProcessLookupError."""
    try:
        status = Path(f"/proc/{pid}/status").read_text()
    except FileNotFoundError:
        status = ""
    peak_kib = re.search(r"VmHWM:\s+(\d+)", status)  # A zombie has no such line.
    if not peak_kib:
        raise ProcessLookupError(pid)
    return int(peak_kib[1]) >> 10
