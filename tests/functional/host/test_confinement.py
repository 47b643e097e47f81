"""What a confined program, such as haproxy or the proxy, can do."""

import json
import os
import socket
import subprocess
import sys

import pytest

from ovn_metadata.system import confinement

ATTEMPTS = """
import ctypes, json, os, socket, sys, threading
own, other, port, neighbour = sys.argv[1:]

def unshare():
    if ctypes.CDLL(None).unshare(0x40000000):
        raise OSError

def works(attempt):
    try:
        attempt()
    except (OSError, RuntimeError):
        return False
    return True

print(json.dumps([name for name, attempt in {
    "read": lambda: open("/etc/passwd"),
    "thread": lambda: threading.Thread(target=int).start(),
    "write own": lambda: (open(f"{own}/a", "w"), os.replace(f"{own}/a", f"{own}/b")),
    "write other": lambda: open(f"{other}/a", "w"),
    "connect": lambda: socket.create_connection(("127.0.0.1", int(port))),
    "listen": lambda: socket.create_server(("127.0.0.1", 8080)),
    "signal": lambda: os.kill(int(neighbour), 0),
    "netlink": lambda: socket.socket(socket.AF_NETLINK, socket.SOCK_RAW),
    "unshare": unshare,
}.items() if works(attempt)]))
"""


def test_a_confined_program_can_do_only_what_it_is_granted_and_its_parent_stays_free(host):
    if confinement.landlock_version() < confinement.FULL_LANDLOCK:
        pytest.xfail("this kernel has Landlock in part, or not at all")
    own = host.directory / "own"
    own.mkdir()
    with socket.create_server(("127.0.0.1", 0)) as server:
        words = [own, host.directory, server.getsockname()[1], os.getpid()]
        command = [sys.executable, "-c", ATTEMPTS, *map(str, words)]

        def possible(start, **grants):
            return json.loads(start(command, stdout=subprocess.PIPE, **grants).communicate()[0])

        assert possible(confinement.popen) == ["read", "thread"]
        granted = possible(confinement.popen, writable=[own], connects=True)
        assert granted == ["read", "thread", "write own", "connect"]
        assert len(possible(subprocess.Popen)) == 9
