"""Does what the agent does as it starts, in a process of the agent's user, and changes nothing.

`python -m ovn_metadata.diagnosis.trial CONFIG_FLAGS...` prints its verdicts as JSON.
"""

from __future__ import annotations

import json
import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

from oslo_config import cfg

from ovn_metadata.agent import logs, preflight
from ovn_metadata.config import Config, Remote, reading
from ovn_metadata.diagnosis import access, agent
from ovn_metadata.diagnosis.verdicts import Verdict, fault, ok
from ovn_metadata.errors import Error
from ovn_metadata.host import database_sockets, helper
from ovn_metadata.host.accounts import Account
from ovn_metadata.ovs import session
from ovn_metadata.system import agent_lock, tcp_socket


def run_as(account: Account, flags: Sequence[str]) -> list[Verdict]:
    """The caller must be root or that user."""
    user = access.name_of(account)
    become: dict[str, Any] = {}
    if account.uid != os.geteuid():
        groups = os.getgrouplist(user, account.gid)
        become = {"user": account.uid, "group": account.gid, "extra_groups": groups}
    # Files, for the helper would keep a pipe open. No terminal, for the unit has none.
    with tempfile.TemporaryFile("w+") as verdicts, tempfile.TemporaryFile("w+") as complaints:
        try:
            subprocess.run(
                [sys.executable, "-m", __name__, *flags],
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=verdicts,
                stderr=complaints,
                start_new_session=True,
                check=True,
                **become,
            )
        except (OSError, subprocess.CalledProcessError) as error:
            complaints.seek(0)
            cause = complaints.read().strip().rpartition("\n")[2] or error
            step = "install the package where every user can read it"
            return [fault("agent's rights", f"{user} cannot run our code: {cause}", step)]
        verdicts.seek(0)
        return [Verdict(*each) for each in json.load(verdicts)]


class _Complaints(logging.Handler):
    """Keeps what sudo, rootwrap and the helper print, which oslo.privsep logs."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.lines: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if line := record.getMessage().partition("privsep log: ")[2]:
            self.lines.append(line)


def _start(flags: Sequence[str]) -> Iterator[Verdict]:
    logging.getLogger().addHandler(complaints := _Complaints())
    user = access.name_of(Account(os.geteuid(), os.getegid()))
    try:
        logs.register_options(cfg.CONF)
        config = reading.build(reading.parse(cfg.CONF, flags))
        preflight.check(config)
        helper.start(config, reading.flags(cfg.CONF))
    except Error as error:
        yield fault("start", f"as {user}: {'; '.join([str(error), *complaints.lines[-1:]])}")
        return
    yield ok("start", f"{user} can read the options and start the privileged helper")
    database_sockets.reach_through_helper()
    yield from _connections(config)


def _remotes(config: Config) -> dict[str, tuple[Remote, str, str]]:
    """Return the databases in use, each with its schema and its option."""
    remotes = {}
    if config.uses("vswitch"):
        remotes["vswitch"] = config.vswitch, "Open_vSwitch", "[ovs] ovsdb_connection"
    if config.uses("southbound"):
        remotes["southbound"] = config.southbound, "OVN_Southbound", "[ovn] ovn_sb_connection"
    if config.manage_northbound:
        remotes["northbound"] = config.northbound, "OVN_Northbound", "[ovn] ovn_nb_connection"
    return remotes


def _connections(config: Config) -> Iterator[Verdict]:
    for name, (remote, schema, option) in _remotes(config).items():
        try:
            version = session.fetch_schema(remote, schema)["version"]
            yield ok(name, f"{remote} answers, with schema {version}")
        except Error as error:
            yield fault(name, f"{remote}: {error}", f"check that it runs, and {option}")
    yield from agent.probe_nova_directly(config)
    if config.metrics_listen:
        try:
            if not agent_lock.is_held(config.state.lock):  # an agent would hold the port itself
                tcp_socket.listen(*config.metrics_listen).close()
            yield ok("metrics", "the agent can listen")
        except Error as error:
            yield fault("metrics", str(error), "check [metadata] metrics_listen")


if __name__ == "__main__":
    print(json.dumps(list(_start(sys.argv[1:]))))
