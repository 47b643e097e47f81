"""Control sockets: one JSON request on a line, one JSON reply. For the operator's tools alone."""

from __future__ import annotations

import contextlib
import json
import logging
import socket
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ovn_metadata.errors import Error
from ovn_metadata.system import unix_socket, watcher

LOG = logging.getLogger(__name__)

MAX_REQUEST_BYTES = 64 * 1024
TIMEOUT_S = 20
RETRY_S = 0.2
STATUS_TIMEOUT_S = 5  # it waits for no I/O, and a scrape of the metrics is given up after 10 s

Handlers = Mapping[str, Callable[..., Any]]


class NotRunning(Error):
    """Nothing listens on a control socket."""


def serve(listener: socket.socket, handlers: Handlers) -> None:
    """Answer `{"command": NAME, **arguments}` with `handlers[NAME](**arguments)`, in threads."""

    def accept() -> None:
        try:
            client, _ = listener.accept()
        except BlockingIOError:  # another process has taken it
            return
        except OSError:  # out of descriptors, for now
            time.sleep(RETRY_S)
            return
        watcher.Pool().submit(_answer, client, handlers)

    listener.setblocking(False)
    watcher.Task(accept).follow(listener.fileno())


def _answer(client: socket.socket, handlers: Handlers) -> None:
    client.settimeout(TIMEOUT_S)
    with contextlib.suppress(OSError), client, client.makefile("rb") as stream:
        line = stream.readline(MAX_REQUEST_BYTES)
        try:
            request = json.loads(line)
            reply = json.dumps({"result": handlers[request.pop("command")](**request)})
        except Exception as error:
            LOG.debug("a control request failed", exc_info=True)
            reply = json.dumps({"error": str(error) if isinstance(error, Error) else repr(error)})
        client.sendall(reply.encode() + b"\n")


def ask(path: Path, command: str, timeout_s: float = TIMEOUT_S, /, **arguments: Any) -> Any:
    """Return the result of `command` from the process behind the socket at `path`."""
    try:
        with unix_socket.connect(path, timeout_s) as server, server.makefile("rb") as stream:
            server.sendall(json.dumps({"command": command, **arguments}).encode() + b"\n")
            reply = json.loads(stream.readline())
    except (FileNotFoundError, ConnectionRefusedError):
        raise NotRunning(f"nothing listens on {path}; is the agent running?") from None
    except PermissionError:
        raise Error(f"cannot open {path}: run this as root or as the agent's user") from None
    except (OSError, ValueError) as error:
        raise Error(f"no answer on {path}: {error}") from None
    if "error" in reply:
        raise Error(f"{command} failed: {reply['error']}")
    return reply["result"]


def status(path: Path) -> dict[str, Any]:
    """Return a process's status, and give up early on one that is frozen."""
    account: dict[str, Any] = ask(path, "status", STATUS_TIMEOUT_S)
    return account
