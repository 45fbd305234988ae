"""Accepts connections, and makes room for new ones by closing those that do nothing.

The event loop's own server would accept until the process is out of files, and from then on close
every new connection without a word.
"""

import asyncio
import heapq
import logging
import socket
import ssl
import time
from collections.abc import Callable
from operator import attrgetter

from kvrelay.services.gateway.connections import (
    STALLED_AFTER_S,
    Connection,
    Connections,
    SizedReads,
)
from kvrelay.services.runtime import open_files

# The most connections that may wait for their clients, however many files the process may open.
_MAX_WAITING = 8192
_BATCH_SIZE = 32  # how many connections are accepted, or closed, before other work can run
_ACCEPT_PAUSE_S = 0.02
_WARNING_INTERVAL_S = 60.0

logger = logging.getLogger(__name__)


class Listener:
    """Accepts on one socket for as long as there is room for more connections."""

    def __init__(
        self,
        listening: socket.socket,
        tls: ssl.SSLContext | None,
        connections: Connections,
        make_connection: Callable[[socket.socket], Connection],
    ) -> None:
        self._listening = listening
        self._tls = tls
        self._connections = connections
        self._make_connection = make_connection
        self._loop = asyncio.get_running_loop()
        self._starting: set[asyncio.Task[None]] = set()
        self._next_warning_s = 0.0
        self._is_closed = False
        listening.setblocking(False)
        self._resume_accepting()

    def tick(self) -> None:
        """Enforces the connections' deadlines. The server calls this about once a second."""
        now_s = time.monotonic()
        for connection in list(self._connections.waiting):
            connection.check_deadline(now_s)
        if self._connections.ran_out_of_files and now_s >= self._next_warning_s:
            self._next_warning_s = now_s + _WARNING_INTERVAL_S
            logger.warning(
                "Out of open files (the limit is %d), so idle connections are closed, and "
                "requests that do not fit get 429. %s",
                open_files.limit(),
                open_files.ADVICE,
            )
        self._connections.ran_out_of_files = False

    def close(self) -> None:
        self._is_closed = True
        self._loop.remove_reader(self._listening.fileno())
        self._listening.close()

    def _resume_accepting(self) -> None:
        if not self._is_closed:
            self._loop.add_reader(self._listening.fileno(), self._accept)

    def _accept(self) -> None:
        connections = self._connections
        free_files = connections.capacity - len(connections.open)
        room = min(free_files, _MAX_WAITING - len(connections.waiting))
        if free_files <= 0:
            connections.ran_out_of_files = True
        if room <= 0:
            self._make_room()
        for _ in range(min(room, _BATCH_SIZE)):
            try:
                client, _ = self._listening.accept()
            except BlockingIOError:
                return
            except OSError as error:  # That one connection failed, or else there is a shortage.
                if error.errno in open_files.OUT_OF_FILES:
                    connections.ran_out_of_files = True
                self._make_room()
                return
            task = self._loop.create_task(self._start(self._make_connection(client), client))
            self._starting.add(task)
            task.add_done_callback(self._starting.discard)

    def _make_room(self) -> None:
        """Closes the connections that have stalled longest, and stops accepting for a moment."""
        stalled_before_s = time.monotonic() - STALLED_AFTER_S
        stalled = [
            connection
            for connection in self._connections.waiting
            if connection.waiting_since_s < stalled_before_s
        ]
        for connection in heapq.nsmallest(_BATCH_SIZE, stalled, key=attrgetter("waiting_since_s")):
            connection.evict()
        # New connections wait in the kernel's queue meanwhile.
        self._loop.remove_reader(self._listening.fileno())
        self._loop.call_later(_ACCEPT_PAUSE_S, self._resume_accepting)

    async def _start(self, connection: Connection, client: socket.socket) -> None:
        try:
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            protocol = SizedReads(connection)
            await self._loop.connect_accepted_socket(lambda: protocol, client, ssl=self._tls)
        except OSError:  # The client left, or failed its TLS handshake.
            connection.unregister()
            client.close()
