"""The proxy's process: `python -m ovn_metadata.proxy BACKEND UID GID`, started by the helper.

Standard input is a socket to the agent. It brings the descriptors of the shared state directory,
the control socket and the listeners, and then a line of `Settings` at the start and at every
reload. When it closes, the proxy finishes its requests and ends: nobody would revoke a guest.
"""

from __future__ import annotations

import codecs
import ctypes
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

from ovn_metadata import guest_table
from ovn_metadata.config import State
from ovn_metadata.model import Caller
from ovn_metadata.proxy import log_relay, probe
from ovn_metadata.proxy.activity import Activity
from ovn_metadata.proxy.app import Application
from ovn_metadata.proxy.backend import Backend
from ovn_metadata.proxy.server import Server
from ovn_metadata.proxy.settings import Settings
from ovn_metadata.system import control, descriptors

DRAIN_S = 30
_PR_SET_NO_NEW_PRIVS = 38
_NAMES = State(Path())  # of the files in the shared directory, which is our working directory


def _backend_maker(kind: str) -> Callable[[Settings], Backend]:
    """Import one backend alone. The function returned makes it, or brings it up to date."""
    if kind == "nova":
        from ovn_metadata.proxy.backends.nova.client import NovaBackend

        return NovaBackend

    from ovn_metadata.proxy.backends.local.backend import LocalBackend
    from ovn_metadata.store.directory.instances import InstanceDirectory

    made: list[Backend] = []

    def local(settings: Settings) -> Backend:
        if not made:  # it follows its files by itself
            directory = InstanceDirectory(Path(settings.instance_dir))
            directory.watch()
            made.append(LocalBackend(directory, Path(_NAMES.passwords.name)))
        return made[0]

    return local


def _give_up_root(uid: int, gid: int) -> None:
    for codec in ("ascii", "idna", "latin-1", "unicode-escape"):  # each is an import at first use
        codecs.lookup(codec)
    descriptors.raise_limit()
    os.setgroups([])
    os.setresgid(gid, gid, gid)
    os.setresuid(uid, uid, uid)  # this drops every capability
    if ctypes.CDLL(None).prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))):
        sys.exit("cannot set no-new-privs")


def _control_handlers(kind: str, app: Application, activity: Activity) -> control.Handlers:
    def status() -> dict[str, Any]:
        return {
            "pid": os.getpid(),
            "backend": {"name": kind, **app.backend.status()},
            **activity.status(),
        }

    return {"status": status, "probe": lambda **caller: probe.ask(app.backend, Caller(**caller))}


def _follow_settings(
    lines: BinaryIO, app: Application, make_backend: Callable[[Settings], Backend], server: Server
) -> None:
    try:
        for settings in map(Settings.decode, lines):
            app.backend = make_backend(settings)
            app.limit_rate(settings.rate_limit)
    except ConnectionError:
        pass
    finally:
        server.stop()


def main(kind: str, uid: str, gid: str) -> None:
    make_backend = _backend_maker(kind)
    _give_up_root(int(uid), int(gid))
    channel = socket.socket(fileno=0)
    relay = log_relay.Relay(channel)
    logging.basicConfig(level=logging.INFO, format="%(message)s", handlers=[relay])
    _, received, _, _ = socket.recv_fds(channel, 1, 8)
    lines = channel.makefile("rb")
    if not (first := lines.readline()):
        return
    os.fchdir(received[0])
    control_socket, *listeners = (socket.socket(fileno=each) for each in received[1:])
    settings, activity = Settings.decode(first), Activity(relay.access)
    app = Application(
        guest_table.Reader(Path(_NAMES.guest_table.name)), make_backend(settings), activity
    )
    app.limit_rate(settings.rate_limit)
    server = Server(app, listeners)
    signal.signal(signal.SIGTERM, lambda *_: server.stop())
    control.serve(control_socket, _control_handlers(kind, app, activity))
    threading.Thread(
        target=_follow_settings, args=[lines, app, make_backend, server], daemon=True
    ).start()
    server.run()
    for listener in listeners:
        listener.close()
    relay.announce_retirement()
    server.drain(DRAIN_S)
    relay.flush()
    os._exit(0)  # other threads are blocked in reads


if __name__ == "__main__":
    main(*sys.argv[1:])
