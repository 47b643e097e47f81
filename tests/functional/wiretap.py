"""A relay of bytes in front of an ovsdb-server, which delays or cuts what passes."""

import codecs
import contextlib
import json
import socket
import threading


class Wiretap:
    """Its clients connect to `address`."""

    def __init__(self, server_path):
        self._sent = []
        self._server_path, self._is_cut = str(server_path), False
        self._delivered, self._limit, self._stall_at = 0, None, None
        self._lock, self._sockets = threading.RLock(), []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"tcp:127.0.0.1:{self._listener.getsockname()[1]}"
        self._receivers = []  # the client of each message that the server has sent

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._sockets.append(self._listener)
        self.cut()

    def cut(self):
        """Hang up, now and on every new client."""
        self._is_cut = True
        while self._sockets:
            with contextlib.suppress(OSError), self._sockets.pop() as each:
                each.shutdown(socket.SHUT_RDWR)

    def restore(self, until_request=None):
        """Let clients in again; hold the server's messages from the first request of a method."""
        self._stall_at, self._is_cut = until_request, False

    def allow(self, count):
        """Deliver only so many more of the server's messages; None for all."""
        with self._lock:
            self._stall_at = None
            self._limit = None if count is None else self._delivered + count
            self._deliver()

    def holds(self, text):
        return self._position(text) is not None

    def allow_through(self, text):
        """Deliver the held messages up to the first that holds `text`."""
        self.allow(self._position(text) + 1)

    def _position(self, text):
        held = self._sent[self._delivered :]
        return next((n for n, message in enumerate(held) if text in json.dumps(message)), None)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                server = socket.socket(socket.AF_UNIX)
                if self._is_cut or server.connect_ex(self._server_path):
                    client.close(), server.close()
                    continue
                self._sockets += [client, server]
                for arguments in [
                    (client, server, self._on_request),
                    (server, client, self._on_message),
                ]:
                    threading.Thread(target=self._pump, args=arguments, daemon=True).start()

    def _pump(self, source, sink, handle):
        with contextlib.suppress(OSError):
            for message in _messages(source):
                with self._lock:
                    handle(message, sink)
            sink.shutdown(socket.SHUT_RDWR)

    def _on_request(self, request, server):
        if self._stall_at and request.get("method") == self._stall_at:
            self.allow(0)
        server.sendall(json.dumps(request).encode())

    def _on_message(self, message, client):
        self._sent.append(message)
        self._receivers.append(client)
        self._deliver()

    def _deliver(self):
        for index in range(len(self._sent))[self._delivered : self._limit]:
            with contextlib.suppress(OSError):
                self._receivers[index].sendall(json.dumps(self._sent[index]).encode())
            self._delivered += 1


def _messages(source):
    text, utf8 = "", codecs.getincrementaldecoder("utf-8")()
    while data := source.recv(1 << 20):
        text += utf8.decode(data)
        with contextlib.suppress(ValueError):
            while True:
                message, end = json.JSONDecoder().raw_decode(text)
                text = text[end:].lstrip()
                yield message
