"""Each switch's metadata localport, and the dynamic addresses that the southbound lacks."""

from __future__ import annotations

from typing import Any

from ovn_metadata.ovn import DYNAMIC_ADDRESSES
from ovn_metadata.ovn.northbound import addresses, switches
from ovn_metadata.ovn.northbound.addresses import Ip, Ips
from ovn_metadata.ovn.northbound.facts import Run
from ovn_metadata.ovn.northbound.rows import MARK, VERSION, Switch, SwitchPort

_CHOSEN = "ovn-metadata:chosen"  # on a localport: those of its addresses that the operator set


def converge(switch: Switch, run: Run) -> Ips:
    """Give the switch its localport, as like the present one as can be. Return its addresses."""
    name = switches.localport_name(switch)
    port = next((port for port in switch.ports if port.is_ours and port.name == name), None)
    remove(switch, run, but=port)
    mac, ips, chosen = _choose(switch, port or SwitchPort(), run)
    # Of nested subnets that share an address, the widest comes last and so gives the length.
    lengths = {ip: subnet.prefixlen for subnet, ip in ips.items()}
    entry = " ".join([mac, *map(str, lengths)])
    ids: dict[str, Any] = {
        MARK: VERSION,
        _CHOSEN: " ".join(str(ip) for ip in lengths if ip in chosen),
        "neutron:device_id": switches.device_id(switch),
        "neutron:cidrs": " ".join(f"{ip}/{length}" for ip, length in lengths.items()),
        "neutron:mtu": _mtu(switch, run),
    }
    # Port security would drop the replies, which come from the metadata address.
    columns: dict[str, Any] = {"type": "localport", "addresses": (entry,), "port_security": ()}
    if not port:
        run.insert(switch, SwitchPort(name=name, external_ids=ids, **columns))
    elif any(getattr(port, column) != value for column, value in columns.items()) or any(
        port.external_ids.get(key) != value for key, value in ids.items()
    ):
        run.update(port, external_ids=ids, **columns)
    else:
        return ips
    run.change(switch, port, entry, "localport", f"{name} ({entry})")
    return ips


def _choose(switch: Switch, port: SwitchPort, run: Run) -> tuple[str, Ips, set[Ip]]:
    """Return the port's MAC and addresses, and the addresses that the operator has set."""
    entry, ids = " ".join(port.addresses), port.external_ids
    # OVN does not know the machines of a physical network.
    is_physical = any(each.type in ("localnet", "l2gateway", "vtep") for each in switch.ports)
    taken, taken_macs = switches.taken(switch, run)
    mac = addresses.choose_mac(switch.uuid, addresses.macs_in(entry), taken_macs)
    subnets, current = switches.subnets(switch, run), addresses.ips_in(entry)
    if _CHOSEN in ids:  # an address that we have not written to `cidrs` was set just now
        chosen = set(current).difference(addresses.ips_in(ids.get("neutron:cidrs", "")))
        chosen.update(addresses.ips_in(ids[_CHOSEN]))
    elif is_physical and "exclude_ips" in switch.other_config:
        chosen = set(current)  # version 1 had no such record, and had operators choose this way
    else:
        chosen = set(current).difference(addresses.choose_ips(subnets, (), taken, mac).values())
    kept = [ip for ip in current if ip in chosen or not is_physical]
    ips = addresses.choose_ips(subnets, kept, taken, mac, may_pick=not is_physical)
    for subnet in (subnet for subnet in subnets if subnet not in ips):
        if is_physical:
            run.warn(
                switch,
                f"subnet {subnet} extends to a physical network, so the metadata localport takes "
                "no address there, and guests need an on-link route; to choose a free one, run "
                f"ovn-nbctl lsp-set-addresses {switches.localport_name(switch)} '{mac} ADDRESS'",
            )
        else:
            run.error(
                switch,
                f"subnet {subnet} is full: no free address for the metadata localport; "
                "free one, or shorten other_config:exclude_ips",
            )
    return mac, ips, chosen


def _mtu(switch: Switch, run: Run) -> str | None:
    """Return the smallest MTU that DHCP tells the guests."""
    told = (dhcp.options.get("mtu", "").strip() for dhcp in switches.dhcp_of(switch, run))
    numbers = (int(mtu) for mtu in told if mtu.isdecimal() and len(mtu) <= 5)
    return min((str(mtu) for mtu in numbers if 68 <= mtu <= 65535), key=int, default=None)


def remove(switch: Switch, run: Run, but: SwitchPort | None = None) -> None:
    for port in switch.ports:
        if port.is_ours and port is not but:
            run.change(switch, port, None, "localport", port.label)
            run.require(switch, ports=switch.ports)
            run.detach(switch, port)


def copy_dynamic_addresses(switch: Switch, in_scope: bool, run: Run) -> None:
    """Put what ovn-northd assigned into external_ids, which it copies to the southbound."""
    for port in switch.ports:
        assigned = port.dynamic_addresses
        is_dynamic = port.is_guest and "dynamic" in " ".join(port.addresses).split()
        wanted = assigned if in_scope and is_dynamic and assigned else None
        if wanted != (found := port.external_ids.get(DYNAMIC_ADDRESSES)):
            run.change(port, found, wanted, "addresses", wanted or repr(found))
            # A copy that lags must not give this port an address that is another's by now.
            run.require(port, addresses=port.addresses, dynamic_addresses=assigned or ())
            run.update(port, external_ids={DYNAMIC_ADDRESSES: wanted})
