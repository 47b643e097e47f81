"""The proxy's process: `python -m ovn_metadata.proxy BACKEND UID GID`, from the helper.

Standard input is a socket to the agent. It brings the descriptors of the shared state directory,
the guest table, the control socket and the listeners. Then come a line of `Settings` at the start
and at every reload, and a ping every few seconds. When it closes, the proxy ends.
"""

from __future__ import annotations

import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from typing import Any, BinaryIO

from ovn_metadata import guest_table
from ovn_metadata.http.server import Server
from ovn_metadata.model import Caller
from ovn_metadata.proxy import log_relay
from ovn_metadata.proxy.activity import Activity
from ovn_metadata.proxy.app import Application
from ovn_metadata.proxy.backend import Backend
from ovn_metadata.proxy.settings import Settings
from ovn_metadata.proxy.stage import Context
from ovn_metadata.system import conditions, confinement, control, threads

PROCESS_NAME = b"ovn-meta-proxy"  # by which the helper knows it
DRAIN_S = 30
PRUNE_EVERY_S = 20  # and at the first ping after the table has changed

_MakeBackend = Callable[[Settings, guest_table.Reader], Backend]  # at the start, and at each reload


def _import_backend(kind: str) -> _MakeBackend:
    """Call it while root: the proxy's user may be unable to read the code."""
    if kind == "local":
        from ovn_metadata.proxy.backends.local import backend

        return lambda _, table: backend.in_proxy(table)
    from ovn_metadata.proxy.backends.nova.client import NovaBackend

    return lambda settings, _: NovaBackend(settings)


def _control_handlers(kind: str, app: Application) -> control.Handlers:
    context = app.context

    def status() -> dict[str, Any]:
        return {
            "pid": os.getpid(),
            "backend": {"name": kind, **context.backend.status()},
            **context.activity.status(),
            **app.status(),
            "conditions": conditions.status(),
        }

    return {
        "status": status,
        "guests": lambda: list(context.table.guests().items()),
        "probe": lambda **caller: app.probe(Caller(**caller)),
    }


def _follow_agent(
    lines: BinaryIO,
    relay: log_relay.Relay,
    app: Application,
    make_backend: _MakeBackend,
    server: Server,
) -> None:
    pruned = None
    try:
        for line in lines:
            if line == log_relay.PING:
                state = app.context.table.version(), time.monotonic() // PRUNE_EVERY_S
                if state != pruned or conditions.status():
                    app.prune()
                    pruned = state
                relay.send(log_relay.PONG + " ".join(conditions.kinds()).encode() + b"\n")
            else:
                settings = Settings.decode(line)
                app.context.backend = make_backend(settings, app.context.table)
                app.configure(settings)
    except ConnectionError:
        pass
    finally:
        app.context.has_agent = False
        server.stop()


def _stop_at_sigterm(server: Server) -> None:
    signal.sigwait([signal.SIGTERM])
    server.stop()


def main(kind: str, uid: str, gid: str) -> None:
    make_backend = _import_backend(kind)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP, signal.SIGTERM])
    confinement.give_up_root(int(uid), int(gid), PROCESS_NAME)
    channel = socket.socket(fileno=0)
    relay = log_relay.Relay(channel)
    logging.basicConfig(level=logging.INFO, format="%(message)s", handlers=[relay])
    threads.end_process_on_failure()
    _, (directory, *received), _, _ = socket.recv_fds(channel, 1, 16)
    lines = channel.makefile("rb")
    if not (first := lines.readline()):
        return
    os.fchdir(directory)
    table = guest_table.Reader(received[: guest_table.DESCRIPTORS])
    control_socket, *listeners = (
        socket.socket(fileno=each) for each in received[guest_table.DESCRIPTORS :]
    )
    settings = Settings.decode(first)
    app = Application(Context(table, make_backend(settings, table), Activity(relay.access)))
    app.configure(settings)
    server = Server(app, listeners)
    threads.start("signals", _stop_at_sigterm, server)
    control.serve(control_socket, _control_handlers(kind, app))
    threads.start("agent", _follow_agent, lines, relay, app, make_backend, server)
    server.run()
    for listener in listeners:
        listener.close()
    relay.send(log_relay.RETIRING)
    server.drain(DRAIN_S)
    relay.flush()
    os._exit(0)  # other threads are blocked in reads


if __name__ == "__main__":
    main(*sys.argv[1:])
