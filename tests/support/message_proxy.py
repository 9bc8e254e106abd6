"""Mock proxies that record, reorder or replace the client's protocol messages. No TLS."""

import re
import socket
import struct
import threading
from contextlib import suppress
from typing import NamedTuple

from .postgres import Database
from .service import LOOPBACK, allocate_port

# Parse, Bind, Describe, Execute and Close.
EXTENDED_KINDS = "PBDEC"


class Message(NamedTuple):
    kind: str
    body: bytes

    def get_sql(self):
        """Return the SQL of a Query or Parse message, and "" for another kind."""
        index = {"Q": 0, "P": 1}.get(self.kind)
        return "" if index is None else self.body.split(b"\0")[index].decode()

    def encode(self):
        return self.kind.encode() + struct.pack("!i", len(self.body) + 4) + self.body


def _read_body(stream):
    return stream.read(struct.unpack("!i", stream.read(4))[0] - 4)


class MessageProxy(Database):
    """Passes the server's cancel key on, so that a client cannot detect it.

    `connections` has a list of the client's messages for each connection.
    """

    def __init__(self, database):
        super().__init__(allocate_port(), database.dbname, via=database.via)
        self.user, self.password = database.user, database.password
        self.connections = []
        self._target_port = database.port
        self._listener = socket.create_server((LOOPBACK, self.port))
        threading.Thread(target=self._accept, daemon=True).start()

    def transform_messages(self, messages):
        """Yield the messages to send to the server, given one connection's `messages`."""
        return messages

    def list_sql(self):
        """Return the SQL of every Query and Parse message so far."""
        return [sql for each in self.connections for message in each if (sql := message.get_sql())]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with self._listener, suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client):
        with (
            suppress(OSError, struct.error),
            client,
            client.makefile("rb") as stream,
            socket.create_connection((LOOPBACK, self._target_port)) as server,
        ):
            for endpoint in (client, server):
                endpoint.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            replies = threading.Thread(target=self._copy, args=[server, client], daemon=True)
            replies.start()
            try:
                # The startup message has no type byte.
                server.sendall(Message("", _read_body(stream)).encode())
                for message in self.transform_messages(self._read_messages(stream)):
                    server.sendall(message.encode())
            finally:
                # The client must still get the FATAL error of a backend that has exited.
                with suppress(OSError):
                    server.shutdown(socket.SHUT_WR)
                replies.join()

    def _read_messages(self, stream):
        self.connections.append(messages := [])
        while kind := stream.read(1):
            messages.append(Message(kind.decode(), _read_body(stream)))
            yield messages[-1]

    @staticmethod
    def _copy(server, client):
        with suppress(OSError):
            while chunk := server.recv(1 << 16):
                client.sendall(chunk)
            client.shutdown(socket.SHUT_WR)


class BufferingProxy(MessageProxy):
    """Holds extended-protocol messages until Sync or Flush, and forwards a Query at once."""

    def transform_messages(self, messages):
        held_messages = []
        for message in messages:
            if message.kind in EXTENDED_KINDS:
                held_messages.append(message)
                continue
            if message.kind in "SH":
                yield from held_messages
                held_messages.clear()
            yield message


class RefusingProxy(MessageProxy):
    """Replaces each statement that matches the regular expression `pattern` with a failing one."""

    MISSING_FUNCTION = "function_that_the_server_lacks"

    def __init__(self, database, pattern):
        self.pattern = re.compile(pattern, re.DOTALL)
        self.refused_sql = []
        super().__init__(database)

    def transform_messages(self, messages):
        for message in messages:
            if (sql := message.get_sql()) and self.pattern.search(sql):
                self.refused_sql.append(sql)
                replacement = "; ".join(
                    f"select {self.MISSING_FUNCTION}()" if self.pattern.search(each) else each
                    for each in sql.split("; ")
                ).encode()
                yield message._replace(body=message.body.replace(sql.encode(), replacement, 1))
            else:
                yield message
