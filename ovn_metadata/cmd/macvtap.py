"""Create, hand over and remove the macvtap NICs that instance files describe.

  ovn-metadata macvtap exec web1 -- qemu-system-x86_64 -m 1024 -drive file=web1.img

Only links that these commands made are ever removed.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence
from typing import Any

from ovn_metadata.cmd import arguments, output
from ovn_metadata.config import Config, reading
from ovn_metadata.errors import InputError
from ovn_metadata.host.kernel.links import Link
from ovn_metadata.macvtap import device, nics
from ovn_metadata.macvtap.launch import Launch
from ovn_metadata.store.directory import search
from ovn_metadata.store.instance import canonical_id

_TIMEOUT = "how long to wait for a running agent to serve the NICs; 0 does not wait (default: 30)"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)

    def action(name: str, function: Callable[..., object], summary: str) -> arguments.Add:
        added = actions.add_parser(name, help=summary, description=function.__doc__)
        added.set_defaults(action=function, parser=added)
        add = arguments.adder(added)
        if name in ("up", "down", "exec"):
            add("instance INSTANCE", "an instance's id or name")
        if name in ("up", "exec"):
            add("--timeout S", _TIMEOUT, type=arguments.seconds, default=30)
        if name == "exec":
            added.usage = "%(prog)s [-h] [--timeout S] [--vhost] INSTANCE -- COMMAND..."
        else:
            output.add_format(added)
        return add

    action("up", _up, "create an instance's NICs")
    add = action("exec", _exec, "run QEMU with an instance's NICs, and remove them when it ends")
    add("--vhost", "use vhost-net, if the host has it, for NICs whose file does not say")
    add("command COMMAND", "QEMU and its arguments", nargs=argparse.REMAINDER, type=str)
    action("down", _down, "remove an instance's NICs")("--force", "even from a running guest")
    action("list", _list, "list the NICs, and who holds each open")
    add = action("prune", _prune, "remove the NICs that no guest holds open")
    add("--dry-run", "only say which")


def run(args: argparse.Namespace) -> int:
    return args.action(args, reading.load(args.config_flags)) or 0


def _up(args: argparse.Namespace, config: Config) -> None:
    """Create an instance's macvtap NICs, all or none, in place of any stale ones. If an agent is
    running, return once it serves them."""
    _show(args, _describe(_launch(args, config).up(), config))


def _exec(args: argparse.Namespace, config: Config) -> int:
    """Create an instance's macvtap NICs, and run COMMAND with the -netdev, -device, -uuid and
    -smbios arguments. Signals and the exit status are passed on. The NICs are removed when
    the guest ends."""
    command = _command(args)
    return _launch(args, config).run(command, vhost=args.vhost)


def _down(args: argparse.Namespace, config: Config) -> None:
    """Remove an instance's macvtap NICs, unless a guest holds one open. If the instance's file is
    gone, give its id."""
    with nics.lock():
        ours, instance = nics.ours(), canonical_id(args.instance)
        if not any(link.instance == instance for link in ours):
            instance = search.find(config.instance_dir, args.instance).id
        macvtaps = [link for link in ours if link.instance == instance]
        if not args.force:
            nics.require_unheld(macvtaps, "end that guest, or use --force")
        removed = _describe(macvtaps, config)
        nics.remove(macvtaps)
    _show_removed(args, removed, "removed", f"{args.instance} has no macvtap NIC up")


def _list(args: argparse.Namespace, config: Config) -> None:
    """List the macvtap NICs that these commands made. One that is idle has not been opened yet,
    or is stale."""
    _show(args, _describe(nics.ours(), config))


def _prune(args: argparse.Namespace, config: Config) -> None:
    """Remove the macvtap NICs that these commands made and no process holds open: those left by
    a crash, a shutdown or a migration, and those whose guest has not been started yet."""
    with nics.lock():
        stale = nics.unheld(nics.ours())
        removed = _describe(stale, config)
        if not args.dry_run:
            nics.remove(stale)
    _show_removed(args, removed, "would remove" if args.dry_run else "removed", "no NIC is stale")


def _launch(args: argparse.Namespace, config: Config) -> Launch:
    instance = search.find_served(config.instance_dir, args.instance)
    return Launch(config, instance, args.timeout, output.warn)


def _command(args: argparse.Namespace) -> list[str]:
    """Return the command. Our options may stand between the instance and the `--`."""
    words: list[str] = args.command
    if words and words[0].startswith("-") and "--" in words:
        end = words.index("--")
        args.parser.parse_args([*words[:end], "--", args.instance], args)
        words = words[end + 1 :]
    if not words or words[0].startswith("-"):
        raise InputError(
            f"no command to run; try: macvtap exec {args.instance} -- qemu-system-x86_64 ARGUMENTS"
        )
    return words


def _describe(macvtaps: Sequence[Link], config: Config) -> list[dict[str, Any]]:
    unheld = "idle" if device.sees_all_processes() else "unknown"
    instances = {link.instance for link in macvtaps if link.instance}
    directory = search.mentioning(config.instance_dir, *instances)
    return [
        {
            "name": link.name,
            "instance": link.instance or None,
            "instance_name": found.name if (found := directory.get(link.instance)) else None,
            "mac": link.mac,
            "link": lower.name if (lower := nics.lower_of(link)) else None,
            "mode": link.mode,
            "ifindex": link.ifindex,
            "device": f"/dev/tap{link.ifindex}",
            "state": "in-use" if pids else unheld,
            "pids": pids,
        }
        for link, pids in device.holders(macvtaps).items()
    ]


def _show(args: argparse.Namespace, described: list[dict[str, Any]]) -> None:
    columns = ["name", "instance", "mac", "link", "mode", "device", "state", "pids"]
    rows = []
    for nic in described:
        pids = ",".join(map(str, nic["pids"]))
        cells = nic | {"instance": nic["instance_name"] or nic["instance"], "pids": pids}
        rows.append([cells[column] or "-" for column in columns])
    output.report(
        args, {"nics": described}, output.table(columns, rows) if rows else "no macvtap NIC is up"
    )


def _show_removed(
    args: argparse.Namespace, described: list[dict[str, Any]], verb: str, otherwise: str
) -> None:
    lines = [f"{verb} {nic['name']} ({nic['mac']})" for nic in described]
    output.report(args, {"nics": described}, "\n".join(lines) or otherwise)
