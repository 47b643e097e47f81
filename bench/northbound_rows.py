"""Operations that fill a northbound by the thousand rows, for which ovn-nbctl is too slow."""

from __future__ import annotations

from typing import Any

from ovn_metadata.sandbox.database import Row, encode
from ovn_metadata.sandbox.ports import new_id, new_mac


def _add(table: str, name: str, column: str, child_table: str, /, **child: Any) -> list[Row]:
    handle = f"row{new_id().replace('-', '')}"
    mutation = [column, "insert", ["named-uuid", handle]]
    return [
        {"op": "insert", "table": child_table, "uuid-name": handle, "row": encode(child)},
        {"op": "mutate", "table": table, "where": [["name", "==", name]], "mutations": [mutation]},
    ]


def _ip(switch: int, host: int) -> str:
    return f"10.{switch // 256}.{switch % 256}.{host}"


def _port(switch: int, name: str, /, **columns: Any) -> list[Row]:
    columns["name"] = f"sw{switch}-{name}"
    return _add("Logical_Switch", f"sw{switch}", "ports", "Logical_Switch_Port", **columns)


def guest_port(switch: int, host: int) -> list[Row]:
    return _port(switch, str(host), addresses=f"{new_mac()} {_ip(switch, host)}")


def routed_switch(router: str, switch: int) -> list[Row]:
    """A switch with a subnet of its own and one guest, on a router that exists."""
    uplink = {"name": f"{router}-sw{switch}", "mac": new_mac(), "networks": f"{_ip(switch, 1)}/24"}
    return [
        {"op": "insert", "table": "Logical_Switch", "row": {"name": f"sw{switch}"}},
        *_add("Logical_Router", router, "ports", "Logical_Router_Port", **uplink),
        *_port(switch, router, type="router", options={"router-port": uplink["name"]}),
        *guest_port(switch, 10),
    ]


def floating_ip(router: str, switch: int) -> list[Row]:
    """A NAT rule on the address that the switch's localport has at first, which must then move."""
    nat = {"type": "dnat_and_snat", "external_ip": _ip(switch, 254), "logical_ip": _ip(switch, 10)}
    return _add("Logical_Router", router, "nat", "NAT", **nat)
