"""Finds the ports that an operator means, and follows each one's request hop by hop."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from ovn_metadata.config import Config
from ovn_metadata.diagnosis import agent
from ovn_metadata.diagnosis.datapath import MOST_PORTS, Diagnosis, Explanation, Search
from ovn_metadata.diagnosis.datapath import not_plugged_in as not_plugged_in
from ovn_metadata.diagnosis.hops import bridge, host_hops, macvtap, ovn, tap
from ovn_metadata.diagnosis.hops.libvirt import Domains
from ovn_metadata.diagnosis.query import Query
from ovn_metadata.diagnosis.southbound import CONNECT_TIMEOUT_S
from ovn_metadata.diagnosis.verdicts import Verdict, fault, ok
from ovn_metadata.errors import DatabaseError, Error
from ovn_metadata.ovs.vswitch import Vswitch
from ovn_metadata.store.directory.instances import InstanceDirectory

_DIAGNOSES: dict[str, type[Diagnosis]] = {
    "namespace": ovn.OvnDiagnosis,
    "flow": ovn.OvnDiagnosis,
    "bridge": bridge.BridgeDiagnosis,
    "macvtap": macvtap.MacvtapDiagnosis,
    "tap": tap.TapDiagnosis,
}


def explain(config: Config, query: Query) -> list[Explanation]:
    try:
        status = agent.ask(config)
        search, attachments = Search(config, query, status), status.attachments
    except agent.Absent as absent:
        search, attachments = Search(config, query, absent.verdict), []
    files = InstanceDirectory(config.instance_dir).load()
    domains = _read_libvirt(search, files) if config.libvirt_uri else None
    query.learn_from_files(files.instances())
    if config.uses("vswitch"):
        _read_vswitch(search)
    search.known = [
        (each, port) for each in attachments for port in each.ports if query.means(port)
    ]
    query.ports.update(port.name for _, port in search.known)

    owners = {name: kind(name, search) for name, kind in _DIAGNOSES.items()}
    found = [each for owner in owners.values() for each in owner.explanations()]
    explained = {each.port for each in found}
    # The agent goes on serving the guests that it knows, whatever we could not look at.
    first = [each._replace(state="remark") for each in search.obstacles]
    first.append(ok("binding", "it is plugged in here"))
    for attachment, port in search.known:
        if port.name not in explained:
            hops = [*first, *host_hops.of_port(owners[attachment.datapath], attachment, port)]
            found.append(
                Explanation(port.name, port.instance, attachment.id, attachment.datapath, hops)
            )
    found += _not_served(search, owners.values(), {each.port for each in found})
    if domains:
        found = domains.complete(found, owners.values())
    return found[:MOST_PORTS] or [_not_found(search, files.problems())]


def _read_libvirt(search: Search, files: InstanceDirectory) -> Domains | None:
    try:
        return Domains(search, files)
    except Error as error:
        step = "check that libvirtd runs, and [libvirt] uri; no new guest is served until then"
        search.obstacles.append(fault("libvirt", str(error), step))
        return None


def _read_vswitch(search: Search) -> None:
    vswitch = Vswitch(search.config.vswitch)
    vswitch.database.start()
    try:
        vswitch.database.wait_until_settled(CONNECT_TIMEOUT_S)
    except DatabaseError as error:
        step = "check that it runs, and [ovs] ovsdb_connection"
        search.obstacles.append(fault("Open vSwitch", str(error), step))
        return
    search.vswitch = vswitch
    search.query.learn_from_vswitch(vswitch.interfaces())


def _not_served(
    search: Search, owners: Iterable[Diagnosis], explained: set[str]
) -> Iterator[Explanation]:
    """Explain the OVS ports and the instance files' NICs that lead to none of the agent's ports."""

    def broken(port: str, instance: str, causes: list[Verdict | None]) -> Explanation:
        hops = [*search.obstacles, next(filter(None, causes))]
        if isinstance(search.agent, Verdict):  # which alone knows what is plugged in
            hops = list(host_hops.of_unseen_port(search))
        return Explanation(port, instance, "", "", hops)

    query = search.query
    interfaces = [each for each in query.interfaces if not {each.name, each.iface_id} & explained]
    names = explained | {each.iface_id for each in interfaces}
    macs = {mac for _, port in search.known for mac in port.macs}
    macs |= {each.external_ids.get("attached-mac", "").lower() for each in query.interfaces}
    for each in interfaces:
        yield broken(each.iface_id or each.name, "", [owner.stray(each) for owner in owners])
    for instance, nic in query.nics:
        if nic.port not in names and nic.mac not in macs and not instance.domain_id:
            causes = [owner.unplugged(instance, nic) for owner in owners]
            step = "start the instance, and check the NIC's port name"
            causes.append(not_plugged_in(instance, nic, step))
            yield broken(nic.port or nic.mac, instance.id, causes)


def _not_found(search: Search, file_problems: list[str]) -> Explanation:
    text = search.query.text
    detail = f"found no port, instance, IP or MAC {text!r}"
    step = "check the spelling; 'ovn-metadata status' lists the guests here"
    if file_problems:
        likeliest = min(file_problems, key=lambda problem: text not in problem)
        detail += f"; it may be in a file that is refused: {likeliest}"
        step = "fix that file; 'ovn-metadata instance validate' lists every fault"
    absent = [search.agent] if isinstance(search.agent, Verdict) else []
    return Explanation(
        text, "", "", "", [*search.obstacles, *absent, fault("binding", detail, step)]
    )
