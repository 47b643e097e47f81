"""Checks a configuration against this host: its options, files, programs and connections.

What the agent does as it starts is tried in a process of its user, which prints verdicts as JSON:
`python -m ovn_metadata.diagnosis.checkup connect|offline CONFIG_FLAGS...`
"""

from __future__ import annotations

import json
import logging
import logging.handlers
import os
import pwd
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from oslo_config import cfg

from ovn_metadata.agent import logs, preflight
from ovn_metadata.config import Config, ini, reading, spelling
from ovn_metadata.diagnosis import backend, requirements
from ovn_metadata.diagnosis.verdicts import Verdict, fault, ok, remark
from ovn_metadata.errors import Error
from ovn_metadata.host import database_sockets, helper, units
from ovn_metadata.http import tcp_socket
from ovn_metadata.ovs import session
from ovn_metadata.store.directory.instances import InstanceDirectory
from ovn_metadata.system import agent_lock

_RIGHTS = "agent's rights"


def check(flags: list[str], *, connect: bool) -> Iterator[Verdict]:
    """Read the files that `flags` select, and check all they say."""
    logs.register_options(conf := cfg.ConfigOpts())
    try:
        paths = ini.paths(reading.parse(conf, flags))
        for mistake in spelling.review(ini.assignments(conf)):
            verdict = remark if mistake.is_harmless else fault
            yield verdict("spelling", mistake.detail, mistake.advice)
        config = reading.build(conf)
        preflight.check_options(config)
        logs.check_options(conf)
    except Error as error:
        yield fault("options", str(error))
        return
    if paths:
        yield ok("options", f"read {', '.join(paths)}")
    else:
        yield remark("options", "found no config file, so all are defaults", "give --config-file")
    if config.has_remote_backend and not config.shared_secret:
        yield remark("secret", "metadata_proxy_shared_secret is empty, so anybody can sign")
    yield requirements.kernel(config)
    yield requirements.haproxy()
    unready = False
    for name, step in preflight.checks(config).items():
        try:
            step(config)
            yield ok(name, "usable")
        except Error as error:
            unready = True
            yield fault(name, str(error))
    yield from _as_agent(config, conf, connect=connect and not unready)


def _agent_user(config: Config, conf: Any) -> str:
    """Return the name or number of the agent's user: the unit's, if it has these config files.

    Failing that, and if we are root, it is the owner of the agent's state.
    """
    unit = units.settings()
    in_unit = [Path(path).resolve() for _, path in units.config_flags(unit)]
    paths = [Path(path).resolve() for path in ini.paths(conf)]
    if any(path.is_relative_to(each) for path in paths for each in in_unit):
        return unit.get("User") or "root"
    state = filter(os.path.exists, [config.state.private, config.state_path])
    return str(os.geteuid() or next((path.stat().st_uid for path in state), 0))


def _as_agent(config: Config, conf: Any, *, connect: bool) -> list[Verdict]:
    """Try the files as the agent's user; with `connect`, the helper and the servers too."""
    user, become = _agent_user(config, conf), dict[str, Any]()
    if user != str(os.geteuid()):
        try:
            entry = pwd.getpwuid(int(user)) if user.isdecimal() else pwd.getpwnam(user)
        except KeyError:
            return [fault(_RIGHTS, f"its user, {user}, is unknown", "run 'ovn-metadata install'")]
        user, groups = entry.pw_name, os.getgrouplist(entry.pw_name, entry.pw_gid)
        if entry.pw_uid != os.geteuid():
            become = {"user": entry.pw_uid, "group": entry.pw_gid, "extra_groups": groups}
    if become and os.geteuid():
        return [fault(_RIGHTS, f"not tried as {user}", "run this as root")]
    if not (become or connect):
        return [*_instance_files(config), _rights(config, conf)]
    command = [sys.executable, "-m", __name__, "connect" if connect else "offline"]
    # Files, for the helper would keep a pipe open. No terminal, for the unit has none.
    with tempfile.TemporaryFile("w+") as verdicts, tempfile.TemporaryFile("w+") as complaints:
        try:
            subprocess.run(
                [*command, *reading.flags(conf)],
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
            return [fault(_RIGHTS, f"{user} cannot run our code: {cause}", step)]
        verdicts.seek(0)
        return [Verdict(*each) for each in json.load(verdicts)]


def _whoami() -> str:
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        return str(os.geteuid())


def _start(mode: str, *flags: str) -> Iterator[Verdict]:
    # oslo.privsep logs what sudo, rootwrap and the helper print.
    logging.getLogger().addHandler(log := logging.handlers.BufferingHandler(1000))
    try:
        logs.register_options(cfg.CONF)
        config = reading.build(reading.parse(cfg.CONF, flags))
        yield from [*_instance_files(config), _rights(config, cfg.CONF)]
        if mode == "offline":
            return
        preflight.check(config)
        helper.start(config, reading.flags(cfg.CONF))
    except Error as error:
        said = [record.getMessage().partition("privsep log: ")[2] for record in log.buffer]
        causes = [str(error), *list(filter(None, said))[-1:]]
        yield fault("start", f"as {_whoami()}: {'; '.join(causes)}")
        return
    yield ok("start", f"{_whoami()} can read the options and start the privileged helper")
    database_sockets.reach_through_helper()
    yield from _connections(config)


def _rights(config: Config, conf: Any) -> Verdict:
    needed = [config.state.private, config.external_pids, config.proxy_socket.parent]
    paths = filter(None, [*needed, logs.log_file(conf)])
    existing = {next(filter(os.path.exists, (path, *path.parents))) for path in paths}
    if denied := sorted(str(path) for path in existing if not os.access(path, os.W_OK)):
        step = f"grant that, or check state_path, which is {config.state_path}"
        return fault(_RIGHTS, f"{_whoami()} cannot write in {', '.join(denied)}", step)
    return ok(_RIGHTS, f"{_whoami()} can use its files")


def _instance_files(config: Config) -> list[Verdict]:
    name, directory = "instance files", InstanceDirectory(config.instance_dir)
    if config.libvirt_uri:  # a file may then wait for its domain
        directory.set_domains({})
    if problems := directory.load().problems():
        step = f"correct that; {_whoami()} must be able to read the file"
        return [fault(name, problem, step) for problem in problems]
    if os.path.exists(directory.path):
        return [ok(name, f"{len(directory.instances())} valid in {directory.path}")]
    detail = f"{directory.path} does not exist yet, so no guest is answered"
    return [] if config.has_remote_backend else [remark(name, detail)]


def _connections(config: Config) -> Iterator[Verdict]:
    for name, is_used, schema, option in [
        ("vswitch", config.uses("vswitch"), "Open_vSwitch", "[ovs] ovsdb_connection"),
        ("southbound", config.uses("southbound"), "OVN_Southbound", "[ovn] ovn_sb_connection"),
        ("northbound", config.manage_northbound, "OVN_Northbound", "[ovn] ovn_nb_connection"),
    ]:
        remote = getattr(config, name)
        try:
            if is_used:
                version = session.fetch_schema(remote, schema)["version"]
                yield ok(name, f"{remote} answers, with schema {version}")
        except Error as error:
            yield fault(name, f"{remote}: {error}", f"check that it runs, and {option}")
    yield from backend.probe_nova_directly(config)
    if config.metrics_listen:
        try:
            if not agent_lock.is_held(config.state.lock):  # an agent would hold the port itself
                tcp_socket.listen(*config.metrics_listen).close()
            yield ok("metrics", "the agent can listen")
        except Error as error:
            yield fault("metrics", str(error), "check [metadata] metrics_listen")


if __name__ == "__main__":
    print(json.dumps(list(_start(*sys.argv[1:]))))
