"""The privileged helper: its oslo.privsep context, and how it is started.

Entry points are the functions marked `@privileged`. They take ids and addresses, which they
validate, and never a command, a path or config text. What else they need comes from `settings`.
"""

from __future__ import annotations

import contextlib
import functools
import os
import shlex
import signal
import socket
import sysconfig
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, ParamSpec, TypeVar, cast

from oslo_config import cfg
from oslo_privsep import capabilities, daemon, priv_context

import ovn_metadata
from ovn_metadata.config import Config
from ovn_metadata.errors import HostError, InputError
from ovn_metadata.system import compat

ROOTWRAP_CONFIG = "/etc/ovn-metadata/rootwrap.conf"
SECTION = "ovn_metadata_privsep"  # [privsep] is Neutron's, and names its helper

CONTEXT = priv_context.PrivContext(
    ovn_metadata.__name__,
    cfg_section=SECTION,
    pypath=f"{__name__}.CONTEXT",
    timeout=120,
    capabilities=[
        capabilities.CAP_SYS_ADMIN,  # namespaces and their mounts
        capabilities.CAP_NET_ADMIN,  # links, addresses, routes
        capabilities.CAP_NET_BIND_SERVICE,  # port 80, for haproxy
        capabilities.CAP_NET_BROADCAST,  # netlink events from our namespaces
        capabilities.CAP_KILL,  # haproxy is another user's
        capabilities.CAP_DAC_OVERRIDE,  # and so is the state directory
        capabilities.CAP_SYS_PTRACE,  # to see haproxy in /proc, and in which namespace it runs
    ],
)

P = ParamSpec("P")
R = TypeVar("R")


class Settings(NamedTuple):
    config: Config
    agent_uid: int


_inherited: Settings | None = None
on_exit: list[Callable[[], None]] = []  # run in the helper once the agent has gone, however it went


def privileged(function: Callable[P, R]) -> Callable[P, R]:
    """Make `function` an entry point. Sequences reach it, and come back, as tuples."""

    @functools.wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except OSError as error:
            raise HostError(f"{function.__name__.replace('_', ' ')}: {error}") from None

    return cast(Callable[P, R], CONTEXT.entrypoint(guarded))


def settings() -> Settings:
    """In the helper: the agent's settings. `helper_config` says how far they can be trusted."""
    assert _inherited
    return _inherited


def adopt(given: Settings) -> None:
    global _inherited
    _inherited = given
    compat.call_when_helper_ends(on_exit)


def start(config: Config, config_flags: Sequence[str]) -> None:
    """Start the helper. Call this before any thread: root's helper is forked."""
    set_command(config_flags or ["--config-file", os.devnull])
    cfg.CONF.set_default("thread_pool_size", 16, SECTION)
    if os.geteuid() == 0:
        adopt(Settings(config, 0))
        interrupt = signal.signal(signal.SIGINT, signal.SIG_DFL)  # no traceback in the fork
        agent = os.getpid()
        try:
            CONTEXT.start(priv_context.Method.FORK)
        finally:
            if os.getpid() != agent:  # the helper raises if the agent ends with a reply unread
                os._exit(0)
        signal.signal(signal.SIGINT, interrupt)
        return
    try:
        CONTEXT.start(priv_context.Method.ROOTWRAP)
    except (daemon.FailedToDropPrivileges, OSError):
        raise InputError(
            "cannot start the privileged helper through sudo; "
            "'ovn-metadata install' sets up sudo and rootwrap, and the log may say more"
        ) from None


def disconnect() -> None:
    """Fail the calls that wait for the helper. The next call starts a new one."""
    with contextlib.suppress(OSError):
        if channel := CONTEXT.channel:  # CONTEXT.stop() would wait for the helper to agree
            channel.writer.writesock.shutdown(socket.SHUT_RDWR)


def set_command(config_flags: Sequence[str]) -> None:
    """Say how oslo.privsep starts a helper, also in the place of one that has ended."""
    scripts = Path(sysconfig.get_path("scripts"))
    if os.geteuid() == 0:
        command = ["env", "-u", "SUDO_UID", str(scripts / "ovn-metadata-helper")]
    else:  # ovn-metadata-rootwrap says why its arguments go by a pipe
        sudo = f'printf "%s\\0" "$@" | sudo -n "$0" {ROOTWRAP_CONFIG} privsep-helper "*"'
        command = ["sh", "-c", sudo, str(scripts / "ovn-metadata-rootwrap")]
    cfg.CONF.set_default("helper_command", shlex.join([*command, *config_flags]), SECTION)
