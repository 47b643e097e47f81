"""The config of a helper that sudo started, for a caller who names the files and may own them.

They are read with the caller's rights. What would give the caller more than it has counts only
from files that are root's alone and below /etc: elsewhere even root's may hold another's text.
"""

from __future__ import annotations

import contextlib
import os
import pwd
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from oslo_config import cfg

from ovn_metadata.config import options, reading, selection
from ovn_metadata.errors import InputError
from ovn_metadata.host import accounts, helper

forgeable: set[tuple[str, str]] = set()  # the options that root did not set as they are


def read(chosen: Sequence[tuple[str, Path]], caller: int) -> helper.Settings:
    """Return the settings from the flags `chosen`. Call it before any thread."""
    with _as_user(caller):
        conf = _parse([str(word) for flag in chosen for word in flag])
        config = reading.build(conf)
        if caller:
            paths = (path.resolve() for path in selection.files(chosen))
            roots = _parse([f"{selection.FILE}={path}" for path in paths if _is_roots(path)])
            forgeable.update(_differences(conf, roots))
    if not (
        all(is_set_by_root("DEFAULT", f"metadata_proxy_{part}") for part in ("user", "group"))
        or _gains_nothing(accounts.guest_facing(config, caller), caller)
    ):
        raise InputError(
            "[DEFAULT] metadata_proxy_user and metadata_proxy_group: set an account other than "
            "the agent's own in a file below /etc that only root can change"
        )
    return helper.Settings(config, caller)


def is_set_by_root(section: str, name: str) -> bool:
    """In the helper: whether an option has its default, or the value that root gave it."""
    return (section, name) not in forgeable


def _parse(flags: Sequence[str]) -> Any:
    return reading.parse(cfg.ConfigOpts(), flags, implicit=False)


def _differences(conf: Any, roots: Any) -> Iterator[tuple[str, str]]:
    for section, members in options.SECTIONS.items():
        for option in members:
            with contextlib.suppress(InputError):  # root's may be a placeholder
                if reading.value_of(roots, section, option) == reading.value_of(
                    conf, section, option
                ):
                    continue
            yield section, option.dest


def _is_roots(path: Path) -> bool:
    return path.is_relative_to("/etc") and all(
        found.st_uid == 0 and not found.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
        for found in map(os.lstat, [path, *path.parents])
    )


def _gains_nothing(account: accounts.Account, caller: int) -> bool:
    user = pwd.getpwuid(caller)
    groups = os.getgrouplist(user.pw_name, user.pw_gid)
    return account.uid in (caller, accounts.NOBODY) and account.gid in (*groups, accounts.NOBODY)


@contextlib.contextmanager
def _as_user(uid: int) -> Iterator[None]:
    user, own_gid, own_groups = pwd.getpwuid(uid), os.getegid(), os.getgroups()
    os.initgroups(user.pw_name, user.pw_gid)
    os.setegid(user.pw_gid)
    os.seteuid(uid)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(own_gid)
        os.setgroups(own_groups)
