"""Stands between clients and a database's UNIX socket, and keeps all that passes."""

from __future__ import annotations

import contextlib
import select
import socket
import threading
from pathlib import Path


class Recorder:
    def __init__(self, path: Path, server_path: Path) -> None:
        self.address = f"unix:{path}"
        self.sent, self.received = bytearray(), bytearray()  # by the clients
        self._listener = socket.create_server(str(path), family=socket.AF_UNIX)
        threading.Thread(target=self._accept, args=[str(server_path)], daemon=True).start()

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self, server_path: str) -> None:
        with contextlib.suppress(OSError):
            while True:
                client, server = self._listener.accept()[0], socket.socket(socket.AF_UNIX)
                server.connect(server_path)
                threading.Thread(target=self._relay, args=[client, server], daemon=True).start()

    def _relay(self, client: socket.socket, server: socket.socket) -> None:
        with client, server, contextlib.suppress(OSError):
            while True:
                sender = select.select([client, server], [], [])[0][0]
                if not (data := sender.recv(65536)):
                    return
                (self.received if sender is server else self.sent).extend(data)
                (client if sender is server else server).sendall(data)
