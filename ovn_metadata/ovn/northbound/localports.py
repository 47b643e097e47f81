"""Each switch's metadata localport, and the dynamic addresses that the southbound lacks."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from ipaddress import IPv4Address

from ovn_metadata.ovn import DYNAMIC_ADDRESSES
from ovn_metadata.ovn.northbound import addresses, switches
from ovn_metadata.ovn.northbound.addresses import Ip, Subnet
from ovn_metadata.ovn.northbound.changes import Change, Plan, Subject
from ovn_metadata.ovn.northbound.rows import MARK, VERSION, Switch, SwitchPort
from ovn_metadata.ovn.northbound.switches import Surroundings

_SWITCH, _PORT = "Logical_Switch", "Logical_Switch_Port"
_CHOSEN = "ovn-metadata:chosen"  # on a localport: those of its addresses that the operator set


@dataclass(frozen=True)
class Localport:
    """The port that a switch is to have."""

    where: Surroundings
    mac: str
    ips: Mapping[Subnet, Ip]
    chosen: Collection[Ip]

    def ipv4_in(self, cidr: str) -> IPv4Address | None:
        subnet = addresses.subnet_of(cidr)
        ip = self.ips.get(subnet) if subnet else None
        return ip if isinstance(ip, IPv4Address) else None

    @property
    def prefix_lengths(self) -> dict[Ip, int]:
        lengths: dict[Ip, int] = {}
        for subnet, ip in self.ips.items():
            lengths[ip] = min(subnet.prefixlen, lengths.get(ip, subnet.prefixlen))
        return lengths

    @property
    def external_ids(self) -> dict[str, str | None]:
        mtu = self.where.mtu()
        return {
            MARK: VERSION,
            _CHOSEN: " ".join(str(ip) for ip in self.prefix_lengths if ip in self.chosen),
            "neutron:device_id": switches.device_id(self.where.switch),
            "neutron:cidrs": " ".join(f"{ip}/{n}" for ip, n in self.prefix_lengths.items()),
            "neutron:mtu": str(mtu) if mtu else None,
        }


def desired_localport(where: Surroundings, plan: Plan) -> Localport:
    """Return the localport that the switch is to have, as like its present one as can be."""
    switch, port = where.switch, _present(where.switch)
    entry = " ".join(port.addresses) if port else ""
    mac = addresses.choose_mac(switch.uuid, addresses.macs_in(entry), where.taken_macs())
    subnets, taken, current = where.subnets(), where.taken(plan), addresses.ips_in(entry)
    ids = port.external_ids if port else {}
    if _CHOSEN in ids:  # an address that we have not written to `cidrs` was set just now
        chosen = set(current).difference(addresses.ips_in(ids.get("neutron:cidrs", "")))
        chosen.update(addresses.ips_in(ids[_CHOSEN]))
    elif switch.is_physical and "exclude_ips" in switch.other_config:
        chosen = set(current)  # version 1 had no such record, and had operators choose this way
    else:
        chosen = set(current).difference(addresses.choose_ips(subnets, (), taken, mac).values())
    kept = [ip for ip in current if ip in chosen or not switch.is_physical]
    ips = addresses.choose_ips(subnets, kept, taken, mac, may_pick=not switch.is_physical)
    for subnet in (subnet for subnet in subnets if subnet not in ips):
        if switch.is_physical:
            plan.warn(
                Subject.of("switch", switch),
                f"subnet {subnet} extends to a physical network, so the metadata localport takes "
                "no address there, and guests need an on-link route; to choose a free one, run "
                f"ovn-nbctl lsp-set-addresses {switches.localport_name(switch)} '{mac} ADDRESS'",
            )
        else:
            plan.error(
                Subject.of("switch", switch),
                f"subnet {subnet} is full: no free address for the metadata localport; "
                "free one, or shorten other_config:exclude_ips",
            )
    return Localport(where, mac, ips, chosen)


def _present(switch: Switch) -> SwitchPort | None:
    name = switches.localport_name(switch)
    return next((port for port in switch.ports if port.is_ours and port.name == name), None)


def converge(switch: Switch, wanted: Localport | None, plan: Plan) -> None:
    """Plan to add, update or remove the switch's localport."""
    subject = Subject.of("switch", switch)
    kept = _present(switch) if wanted else None
    for port in switch.ports:
        if port.is_ours and port is not kept:
            plan.changes.append(Change(subject, "remove", "localport", port.label))
            plan.require_children(_SWITCH, switch, ports=switch.ports)
            plan.detach(_SWITCH, switch, "ports", port)
    if not wanted:
        return
    name, ids = switches.localport_name(switch), wanted.external_ids
    entry = " ".join([wanted.mac, *map(str, wanted.prefix_lengths)])
    if not kept:
        plan.changes.append(Change(subject, "add", "localport", f"{name} ({entry})"))
        plan.insert(
            _SWITCH,
            switch,
            "ports",
            _PORT,
            name=name,
            type="localport",
            addresses=entry,
            external_ids={key: value for key, value in ids.items() if value is not None},
        )
    elif (kept.type, kept.addresses, kept.port_security) != ("localport", (entry,), ()) or any(
        kept.external_ids.get(key) != value for key, value in ids.items()
    ):
        plan.changes.append(Change(subject, "update", "localport", f"{name} ({entry})"))
        plan.require(_PORT, kept, addresses=kept.addresses, external_ids=kept.external_ids)
        # Port security would drop the replies, which come from the metadata address.
        plan.update(_PORT, kept, type="localport", addresses=entry, port_security=())
        plan.set_keys(_PORT, kept, "external_ids", ids)


def copy_dynamic_addresses(switch: Switch, in_scope: bool, plan: Plan) -> None:
    """Put what ovn-northd assigned into external_ids, which it copies to the southbound."""
    for port in switch.ports:
        dynamic = (
            in_scope
            and port.is_guest
            and any("dynamic" in entry.split() for entry in port.addresses)
        )
        wanted = port.dynamic_addresses if dynamic and port.dynamic_addresses else None
        found = port.external_ids.get(DYNAMIC_ADDRESSES)
        if wanted != found:
            plan.changes.append(
                Change(
                    Subject.of("port", port),
                    Change.action_for(found, wanted),
                    "addresses",
                    wanted or repr(found),
                )
            )
            # A copy that lags must not give this port an address that is another's by now.
            plan.require(
                _PORT,
                port,
                addresses=port.addresses,
                dynamic_addresses=((port.dynamic_addresses,) if port.dynamic_addresses else ()),
            )
            plan.set_keys(_PORT, port, "external_ids", {DYNAMIC_ADDRESSES: wanted})
