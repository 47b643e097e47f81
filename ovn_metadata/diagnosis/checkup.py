"""Checks a configuration against this host: its options, files, programs and connections."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from oslo_config import cfg

from ovn_metadata.agent import logs, preflight
from ovn_metadata.config import Config, ini, reading, spelling
from ovn_metadata.diagnosis import access, requirements, trial
from ovn_metadata.diagnosis.verdicts import Verdict, fault, ok, remark
from ovn_metadata.errors import Error
from ovn_metadata.host.accounts import Account
from ovn_metadata.store.directory.instances import InstanceDirectory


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
    try:
        agent = access.agent_account(config, paths)
    except Error as error:
        yield fault("agent's rights", str(error), "run 'ovn-metadata install'")
        return
    yield from _instance_files(config, agent)
    if not access.can_become(agent):
        yield fault("agent's rights", f"not tried as {access.name_of(agent)}", "run this as root")
        return
    yield _rights(config, agent, paths, logs.log_file(conf))
    if connect and not unready:
        yield from trial.run_as(agent, reading.flags(conf))


def _rights(config: Config, agent: Account, config_paths: list[str], log: Path | None) -> Verdict:
    directories = [config.state.private, config.external_pids, config.proxy_socket.parent]
    needs = [
        *((path, os.R_OK, "read") for path in config_paths),
        *((str(_nearest_existing(path)), os.W_OK | os.X_OK, "write in") for path in directories),
    ]
    if log:
        needs.append((str(log if os.path.exists(log) else log.parent), os.W_OK, "write to"))
    denied = access.problems_as(
        agent,
        lambda: [f"{verb} {path}" for path, mode, verb in needs if not os.access(path, mode)],
    )
    user = access.name_of(agent)
    if denied:
        detail = f"{user} cannot {', nor '.join(dict.fromkeys(denied))}"
        step = f"grant that, or check state_path, which is {config.state_path}"
        return fault("agent's rights", detail, step)
    return ok("agent's rights", f"{user} can use its files")


def _nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if os.path.exists(each))


def _instance_files(config: Config, agent: Account) -> Iterator[Verdict]:
    name, path = "instance files", config.instance_dir
    if not os.path.exists(path):
        if not config.has_remote_backend:
            yield remark(name, f"{path} does not exist yet, so no guest is answered")
        return

    def load() -> InstanceDirectory:
        directory = InstanceDirectory(path)
        if config.libvirt_uri:  # a file may then wait for its domain
            directory.set_domains({})
        return directory.load()

    directory = load()
    if problems := directory.problems():
        yield from (fault(name, problem) for problem in problems)
        return
    if access.can_become(agent) and (
        denied := access.problems_as(agent, lambda: load().problems())
    ):
        step = "let that user's group read them, and enter every directory above"
        yield fault(name, f"as the agent's user, {access.name_of(agent)}: {denied[0]}", step)
    else:
        yield ok(name, f"{len(directory.instances())} valid in {path}")
