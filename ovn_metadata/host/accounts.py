"""Who haproxy and the proxy run as."""

from __future__ import annotations

import grp
import pwd
from typing import NamedTuple

from ovn_metadata.config import Config
from ovn_metadata.errors import InputError

NOBODY = 65534


class Account(NamedTuple):
    uid: int
    gid: int


def user_id(user: str) -> int:
    try:
        return int(user) if user.isdecimal() else pwd.getpwnam(user).pw_uid
    except KeyError:
        raise InputError(f"[DEFAULT] metadata_proxy_user: there is no user {user!r}") from None


def group_id(group: str) -> int:
    try:
        return int(group) if group.isdecimal() else grp.getgrnam(group).gr_gid
    except KeyError:
        raise InputError(f"[DEFAULT] metadata_proxy_group: there is no group {group!r}") from None


def guest_facing(config: Config, agent_uid: int) -> Account:
    """Return the configured account, or the agent's; nobody takes the place of root."""
    uid = (user_id(config.proxy_user) if config.proxy_user else agent_uid) or NOBODY
    if config.proxy_group:
        return Account(uid, group_id(config.proxy_group) or NOBODY)
    try:
        return Account(uid, pwd.getpwuid(uid).pw_gid or NOBODY)
    except KeyError:
        return Account(uid, NOBODY)
