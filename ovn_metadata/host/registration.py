"""Registers the agent as this host's only one, with the settings that it was started on.

A helper that replaces another takes those settings, since the config files may have changed.
"""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import functools
import os
import pickle
from pathlib import Path

from ovn_metadata.errors import Error, HostError
from ovn_metadata.host import helper, helper_config, processes
from ovn_metadata.host.helper import privileged
from ovn_metadata.system import agent_lock


@privileged
def check_in(predecessor: int = 0, is_leaving: bool = False) -> tuple[int, str]:
    """Register the agent, or undo that. Return the helper's pid and its `state_path`.

    A `predecessor` that hangs is killed, or it might yet carry out what it was asked long ago.
    """
    if is_leaving:
        _unregister()
    else:
        _register()
    if predecessor and predecessor != os.getpid():
        processes.kill(predecessor)
    return os.getpid(), str(helper.settings().config.state_path)


def registered_settings(caller: int) -> helper.Settings:
    """Return the settings of the running agent, for a helper that the user `caller` started."""
    try:
        settings, forgeable = pickle.loads(_settings_file().read_bytes())  # only root writes it
    except OSError as error:
        raise Error(f"cannot read {error.filename}: {error.strerror}; restart the agent") from None
    if settings.agent_uid != caller:
        raise Error("the agent of this host is another user's")
    helper_config.forgeable.update(forgeable)
    return helper.Settings(*settings)


@functools.cache
def _register() -> None:
    Path("/proc/self/comm").write_bytes(processes.HELPER_NAME)
    config, agent_uid = helper.settings()
    settings = helper.Settings(dataclasses.replace(config, shared_secret=""), agent_uid)
    agent_lock.REGISTRY.mkdir(exist_ok=True)
    agent_lock.REGISTRY.chmod(0o755)
    # Two agents that start at once take turns. No other user can open this file, to hold it.
    with open(os.open(_settings_file(), os.O_RDWR | os.O_CREAT, 0o600), "wb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        _check_for_another_agent()
        if (link := agent_lock.host_link()).resolve() != config.state.private.resolve():
            link.unlink(missing_ok=True)
            link.symlink_to(config.state.private)
        pickle.dump((settings, helper_config.forgeable), file)
        file.truncate()


def _unregister() -> None:
    _check_for_another_agent()
    _settings_file().unlink(missing_ok=True)
    agent_lock.host_link().unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # it may hold those of other network namespaces
        agent_lock.REGISTRY.rmdir()


def _check_for_another_agent() -> None:
    if agent_lock.host_link().resolve() != helper.settings().config.state.private.resolve():
        try:
            agent_lock.check_host()
        except agent_lock.Locked as error:
            raise HostError(str(error)) from None


def _settings_file() -> Path:
    return agent_lock.host_link().with_suffix(".settings")
