"""What a large instance directory costs, and what an edit in it costs other guests."""

from __future__ import annotations

import argparse
import base64
import hashlib
import time

from bench import meters
from bench.meters import Figures
from bench.stages import Stage
from ovn_metadata.sandbox.guest import Guest
from ovn_metadata.sandbox.machine import wait
from ovn_metadata.sandbox.ports import Port
from ovn_metadata.system import files

INSTANCES, KEYS, SHARED_FILES = 10_000, 1000, 40
BUSY_SHARE = 0.05  # of a core; below it, the agent has finished reading


def _guest(stage: Stage) -> Guest:
    stage.plug(guest := stage.add_guest())
    stage.settle()
    return guest


def _add_instances(stage: Stage, *, shares_files: bool = False) -> None:
    for number in range(INSTANCES):
        keys = Port(["10.1.0.10/16"]).instance_file()
        if shares_files:
            keys.pop("user_data", None)
            keys |= {"profiles": "team", "user_data_file": f"role{number % SHARED_FILES}.sh"}
        stage.agent.write_instance(keys)


def _restart_s(stage: Stage, guest: Guest) -> float:
    stage.agent.kill_all()
    stage.settle()
    return meters.start(stage, [guest])["start to all served, s"]


def _wait_until_read(stage: Stage) -> None:
    wait(lambda: meters.cpu_s_during(stage, 1) < BUSY_SHARE, "rest", meters.LONGEST_WAIT_S)


def store(stage: Stage, size: argparse.Namespace) -> Figures:
    """10,000 instance files, and one guest here."""
    meters.start(stage, [guest := _guest(stage)])
    few_s = _restart_s(stage, guest)
    stage.agent.kill_all()
    _add_instances(stage)
    many_s = _restart_s(stage, guest)
    _wait_until_read(stage)
    figures = {
        "first reply with one file, s": few_s,
        "first reply with all, s": many_s,
        "their ratio": many_s / few_s,
        "memory, MiB": meters.memory_mib(stage),
        **meters.load(guest),
    }
    began = time.monotonic()
    stage.agent.write_instance(guest.port.instance_file() | {"name": "edited"})
    wait(lambda: guest.get().seen.get("name") == "edited", "the edit")
    return figures | {"an edit to its first reply, ms": 1000 * (time.monotonic() - began)}


def _keys(first: int) -> bytes:
    start = b"\0\0\0\x0bssh-ed25519\0\0\0\x20"
    blobs = (start + hashlib.sha256(b"%d" % n).digest() for n in range(first, first + KEYS))
    return b"".join(b"ssh-ed25519 %s\n" % base64.b64encode(blob) for blob in blobs)


def _script(number: int) -> bytes:
    return (b"#!/bin/sh\n# %d\n" % number).ljust(2**20, b"x")


def _longest_wait_s(stage: Stage, guest: Guest) -> float:
    """Ask until the agent rests. A request that is refused goes on waiting."""
    longest_s, is_busy = 0.0, True
    while is_busy:
        cpu_before, until = meters.cpu_s(stage), time.monotonic() + 2
        while (began := time.monotonic()) < until:
            wait(lambda: guest.probe().instance == guest.instance, "a reply", meters.LONGEST_WAIT_S)
            longest_s = max(longest_s, time.monotonic() - began)
            time.sleep(0.1)
        is_busy = meters.cpu_s(stage) - cpu_before > 4 * BUSY_SHARE
    return longest_s


def shared_files(stage: Stage, size: argparse.Namespace) -> Figures:
    """10,000 instances that share 1,000 keys and 40 files of 1 MiB, and one guest that does not."""
    guest, folder = _guest(stage), stage.agent.instance_dir
    (folder / "profiles").mkdir()
    (folder / "profiles/team.yaml").write_text("public_keys_file: team.keys\n")
    (folder / "profiles/team.keys").write_bytes(_keys(0))
    for number in range(SHARED_FILES):
        (folder / f"role{number}.sh").write_bytes(_script(number))
    _add_instances(stage, shares_files=True)
    meters.start(stage, [guest])
    _wait_until_read(stage)
    figures = {"memory, MiB": meters.memory_mib(stage)}
    for what, name, content in [
        ("a script", "role0.sh", _script(SHARED_FILES)),
        ("the keys", "profiles/team.keys", _keys(1)),
    ]:
        files.replace(folder / name, content)
        figures[f"longest wait for a change to {what}, ms"] = 1000 * _longest_wait_s(stage, guest)
    return figures | {"memory after both, MiB": meters.memory_mib(stage)}
