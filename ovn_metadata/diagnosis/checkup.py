"""Checks a configuration against this host: its options, files, programs and connections."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ovn_metadata.agent import logs, preflight
from ovn_metadata.config import Config, Remote, ini, reading, spelling
from ovn_metadata.datapath import registry
from ovn_metadata.diagnosis import access, backend, overview
from ovn_metadata.diagnosis.verdicts import Verdict, fault, ok, remark
from ovn_metadata.errors import Error
from ovn_metadata.host import accounts
from ovn_metadata.host.accounts import Account
from ovn_metadata.ovs import session
from ovn_metadata.store.directory.instances import InstanceDirectory
from ovn_metadata.system import tcp_socket

OPTIONS = "options"  # the check without which there are no others


def check(conf: Any, flags: list[str], *, connect: bool) -> Iterator[Verdict]:
    """Read the files that `flags` select into the ConfigOpts `conf`, and check all they say."""
    logs.register_options(conf)
    try:
        paths = ini.paths(reading.parse(conf, flags))
        for mistake in spelling.review(ini.assignments(conf)):
            verdict = remark if mistake.is_harmless else fault
            yield verdict("spelling", mistake.detail, mistake.advice)
        config = reading.build(conf)
        registry.check_options(config)
        logs.check_options(conf)
    except Error as error:
        yield fault(OPTIONS, str(error))
        return
    if paths:
        yield ok(OPTIONS, f"read {', '.join(paths)}")
    else:
        yield remark(OPTIONS, "found no config file, so all are defaults", "give --config-file")
    if config.has_remote_backend and not config.shared_secret:
        yield remark("secret", "metadata_proxy_shared_secret is empty, so anybody can sign")
    for name, step in preflight.checks(config).items():
        try:
            step(config)
            yield ok(name, "usable")
        except Error as error:
            yield fault(name, str(error))
    agent = access.agent_account(config)
    yield _rights(config, agent, paths, logs.log_file(conf))
    yield from _instance_files(config, agent)
    if connect:
        yield from _connections(config)


def _remotes(config: Config) -> dict[str, tuple[Remote, str, str]]:
    """Return the databases in use, each with its schema and its option."""
    remotes = {}
    if registry.uses(config, "vswitch"):
        remotes["vswitch"] = config.vswitch, "Open_vSwitch", "[ovs] ovsdb_connection"
    if registry.uses(config, "southbound"):
        remotes["southbound"] = config.southbound, "OVN_Southbound", "[ovn] ovn_sb_connection"
    if config.manage_northbound:
        remotes["northbound"] = config.northbound, "OVN_Northbound", "[ovn] ovn_nb_connection"
    return remotes


def _rights(config: Config, agent: Account, config_paths: list[str], log: Path | None) -> Verdict:
    remotes = [remote for remote, _, _ in _remotes(config).values()]
    keys = [config.nova.client_key, *(remote.private_key for remote in remotes)]
    addresses = [address for remote in remotes for address in remote.addresses]
    sockets = [each.removeprefix("unix:") for each in addresses if each.startswith("unix:")]
    directories = [config.state.private, config.external_pids, config.proxy_socket.parent]
    needs = [
        *((path, os.R_OK, "read") for path in filter(os.path.exists, [*config_paths, *keys])),
        *((path, os.W_OK, "connect to") for path in filter(os.path.exists, sockets)),
        *((str(_nearest_existing(path)), os.W_OK | os.X_OK, "write in") for path in directories),
    ]
    if log:
        needs.append((str(log if os.path.exists(log) else log.parent), os.W_OK, "write to"))
    denied = access.problems_as(
        agent,
        lambda: [f"{verb} {path}" for path, mode, verb in needs if not os.access(path, mode)],
        groups=True,
    )
    user = access.name_of(agent)
    if denied:
        detail = f"{user} cannot {', nor '.join(dict.fromkeys(denied))}"
        return fault("agent's rights", detail, "grant that, or run the agent as a user who may")
    return ok("agent's rights", f"{user} can use its files and sockets")


def _nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if os.path.exists(each))


def _instance_files(config: Config, agent: Account) -> Iterator[Verdict]:
    name, path = "instance files", config.instance_dir
    if not os.path.exists(path):
        if not config.has_remote_backend:
            yield remark(name, f"{path} does not exist yet, so no guest is answered")
        return
    directory = InstanceDirectory(path).load()
    if problems := directory.problems():
        yield from (fault(name, problem) for problem in problems)
        return
    readers = {"agent": agent}
    try:
        if not config.has_remote_backend:
            readers["proxy"] = accounts.guest_facing(config, agent.uid)
    except Error:
        return  # which the check of that user has said
    for role, account in readers.items():
        who = f"the {role}'s user, {access.name_of(account)}"
        if not access.can_become(account):
            yield remark(name, f"not tried as {who}", "run this as root")
        elif problems := access.problems_as(
            account, lambda: InstanceDirectory(path).load().problems(), groups=role == "agent"
        ):
            step = "let that user's group read them, and enter every directory above"
            yield fault(name, f"as {who}: {problems[0]}", step)
            return
    yield ok(name, f"{len(directory.instances())} valid in {path}")


def _connections(config: Config) -> Iterator[Verdict]:
    for name, (remote, schema, option) in _remotes(config).items():
        try:
            version = session.fetch_schema(remote, schema)["version"]
            yield ok(name, f"{remote} answers, with schema {version}")
        except Error as error:
            yield fault(name, f"{remote}: {error}", f"check that it runs, and {option}")
    if config.has_remote_backend:
        yield from backend.judge(config, backend.NOBODY, backend.directly(config, backend.NOBODY))
    if config.metrics_listen:
        try:
            if not overview.ask_agent(config):  # which would hold the port itself
                tcp_socket.listen(*config.metrics_listen).close()
            yield ok("metrics", "the agent can listen")
        except Error as error:
            yield fault("metrics", str(error), "check [metadata] metrics_listen")
