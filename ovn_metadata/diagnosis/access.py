"""Tries things with the rights of another user, in a child process."""

from __future__ import annotations

import contextlib
import json
import os
import pwd
from collections.abc import Callable
from pathlib import Path

from ovn_metadata.config import Config
from ovn_metadata.errors import InputError
from ovn_metadata.host.accounts import Account
from ovn_metadata.system import units


def agent_account(config: Config, config_paths: list[str]) -> Account:
    """Return whom the agent runs as: the unit's user, if these are the unit's config files.

    Failing that, and if we are root, the owner of its state tells.
    """
    in_unit = [Path(path).resolve() for _, path in units.config_flags()]
    if any(Path(path).resolve().is_relative_to(each) for path in config_paths for each in in_unit):
        user = units.user()
        try:
            owner = pwd.getpwuid(int(user)) if user.isdecimal() else pwd.getpwnam(user)
        except KeyError:
            raise InputError(f"the user of {units.NAME}, {user}, does not exist") from None
        return Account(owner.pw_uid, owner.pw_gid)
    for path in filter(os.path.exists, [config.state.private, config.state_path]):
        if not os.geteuid():
            with contextlib.suppress(KeyError):
                owner = pwd.getpwuid(path.stat().st_uid)
                return Account(owner.pw_uid, owner.pw_gid)
    return Account(os.geteuid(), os.getegid())


def name_of(account: Account) -> str:
    try:
        return pwd.getpwuid(account.uid).pw_name
    except KeyError:
        return str(account.uid)


def can_become(account: Account) -> bool:
    return os.geteuid() in (0, account.uid)


def problems_as(
    account: Account, look: Callable[[], list[str]], *, groups: bool = True
) -> list[str]:
    """Return what `look` finds as that user, with or without its further groups.

    Call this before any thread. `look` must import nothing: that user may not read our code.
    """
    if os.geteuid() == account.uid:
        return look()
    further = os.getgrouplist(name_of(account), account.gid) if groups else []
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            os.setgroups(further)
            os.setgid(account.gid)
            os.setuid(account.uid)
            with open(writer, "w") as pipe:
                json.dump(look(), pipe)
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader) as pipe:
        found = pipe.read()
    os.waitpid(child, 0)
    return list(json.loads(found)) if found else [f"cannot try this as {name_of(account)}"]
