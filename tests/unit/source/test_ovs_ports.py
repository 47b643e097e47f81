"""Who is on a port of a plain bridge."""

import pytest

from ovn_metadata.ovs.vswitch import Interface
from ovn_metadata.source.ovs_ports import port_of, rival_of
from ovn_metadata.store.instance import Instance, Nic

MAC, CLONES_MAC = "fa:16:3e:00:00:01", "fa:16:3e:00:00:02"
VM_ID = "aaaaaaaa-1111-4111-8111-111111111111"
FILED = Instance("filed", project="its project", nics=(Nic(MAC, "eth"),), file="web.yaml")
KEYS = {"iface-id": "eth", "attached-mac": MAC.upper(), "vm-id": VM_ID.upper()}


def interface(keys=KEYS, name="tap0", ofport=5, requested=None):
    return Interface(f"row of {name}", name, "br0", ofport, keys, 0, requested)


def without(key):
    return {name: value for name, value in KEYS.items() if name != key}


def test_a_file_that_names_the_port_wins_and_can_supply_the_mac():
    port = port_of(interface(), FILED, {}.get)
    assert (port.instance, port.project, port.macs) == ("filed", "its project", (MAC,))
    assert not port.refusal, "a vm-id that is not the file's refuses nothing"
    assert port_of(interface(without("attached-mac")), FILED, {}.get).macs == (MAC,)


def test_a_port_is_in_doubt_while_a_file_may_yet_describe_it():
    port = port_of(interface(), None, {}.get, not_yet=lambda _: "not read yet")
    assert (port.refusal, port.is_pending) == ("not read yet", True)
    assert not port_of(interface(), FILED, {}.get, not_yet=lambda _: "not read yet").refusal


def test_otherwise_vm_id_is_the_instance_and_a_file_with_that_id_gives_the_project():
    port = port_of(interface(without("iface-id")), None, {}.get)
    assert (port.name, port.instance, port.project, port.refusal) == ("tap0", VM_ID, "", "")
    assert port_of(interface(), None, {VM_ID: Instance(VM_ID, project="p")}.get).project == "p"


@pytest.mark.parametrize(
    "keys, cause",
    [
        (without("vm-id"), "no external_ids:vm-id"),
        (KEYS | {"vm-id": "a\r\nX-Instance-ID: b"}, "control character"),
        (without("attached-mac"), "attached-mac"),
        (KEYS | {"attached-mac": "ff:ff:ff:ff:ff:ff"}, "attached-mac"),
        (KEYS | {"attached-mac": f"{MAC},output:1"}, "attached-mac"),
    ],
)
def test_a_port_with_unusable_keys_is_refused(keys, cause):
    assert cause in port_of(interface(keys), None, {}.get).refusal


def test_an_iface_id_on_two_ports_matters_only_if_it_is_what_names_the_instance():
    assert "same iface-id" in port_of(interface(), FILED, {}.get, twins=[interface()]).refusal
    assert not port_of(interface(), None, {}.get, twins=[interface()]).refusal


def test_a_clone_with_the_originals_iface_id_is_refused_and_the_original_is_not():
    clone = interface(KEYS | {"attached-mac": CLONES_MAC})
    assert (
        f"{CLONES_MAC}, but web.yaml gives that port {MAC}" in port_of(clone, FILED, {}.get).refusal
    )
    assert not port_of(interface(), FILED, {}.get, twins=[clone]).refusal


@pytest.mark.parametrize(
    "holder_requests, other_has, is_rival",
    [(None, 9, True), (None, None, True), (7, 9, True), (5, None, True), (5, 9, False)],
)
def test_a_port_that_requests_an_ofport_has_its_holder_refused(
    holder_requests, other_has, is_rival
):
    holder = interface(requested=holder_requests)
    other = interface(name="tap1", ofport=other_has, requested=5)
    assert rival_of(holder, [holder, other]) == ("tap1" if is_rival else "")
