"""`explain` on OVN: a port is followed from its binding on, wherever it is bound."""

from __future__ import annotations

from collections.abc import Iterator

from ovn_metadata.diagnosis.datapath import Diagnosis
from ovn_metadata.diagnosis.explanation import MOST_PORTS, Explanation
from ovn_metadata.diagnosis.hops import acls, ovn_hops
from ovn_metadata.diagnosis.overview import Json
from ovn_metadata.diagnosis.southbound import Southbound
from ovn_metadata.diagnosis.verdicts import Verdict, fault
from ovn_metadata.errors import DatabaseError
from ovn_metadata.ovn.southbound.lookup import Bound
from ovn_metadata.ovs.vswitch import Interface, Vswitch


class OvnDiagnosis(Diagnosis):
    def next_hops(self) -> tuple[str, ...]:
        """Return the addresses that lead to the metadata service, besides the localport's."""
        return ()

    def explanations(self) -> Iterator[Explanation]:
        search = self.search
        if not (self.is_on and (vswitch := search.vswitch)):
            return
        try:
            southbound = Southbound(self.config.southbound)
        except DatabaseError as error:
            step = (
                "check that it runs, and [ovn] ovn_sb_connection; no new guest is served until then"
            )
            search.obstacles.append(fault("southbound", str(error), step))
            return
        ours = {
            port["name"]: (attachment, port)
            for attachment, port in search.known
            if attachment["datapath"] == self.name
        }
        local = {each.iface_id for each in vswitch.interfaces()}
        for bound in southbound.find(search.query, local)[:MOST_PORTS]:
            known = ours.get(name := bound.binding.name)
            hops = list(self._hops(bound, southbound, vswitch, known))
            instance = known[1]["instance"] if known else bound.binding.device_id or ""
            yield Explanation(name, instance, bound.network, self.name, hops)

    def _hops(
        self,
        bound: Bound,
        southbound: Southbound,
        vswitch: Vswitch,
        known: tuple[Json, Json] | None,
    ) -> Iterator[Verdict]:
        yield (binding := ovn_hops.binding(bound, southbound, vswitch))
        if binding.state == "fault":
            return
        localport = southbound.localport(bound)
        yield ovn_hops.localport(bound, localport)
        if localport:
            yield ovn_hops.route(bound.binding, localport, southbound, self.next_hops())
            remote = self.config.vswitch
            if traced := acls.judge(bound.binding, localport, southbound, vswitch, remote):
                yield traced
            yield from self.search.host_hops(*known) if known else self.search.unseen()

    def stray(self, interface: Interface) -> Verdict | None:
        vswitch = self.search.vswitch
        if not (self.is_on and vswitch and interface.bridge == vswitch.integration_bridge):
            return None
        return fault(
            "binding",
            f"{interface.name} is on bridge {interface.bridge}, but no port in the southbound has "
            f"its iface-id, {interface.iface_id!r}",
            "compare that with 'ovn-nbctl show', and check that ovn-northd runs",
        )


class FlowDiagnosis(OvnDiagnosis):
    def next_hops(self) -> tuple[str, ...]:
        return self.config.flow.next_hops
