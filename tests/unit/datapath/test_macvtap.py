"""The decisions about macvtap NICs that need no kernel."""

import json

import pytest

from ovn_metadata.datapath.macvtap import qemu
from ovn_metadata.datapath.macvtap import source as source
from ovn_metadata.datapath.redirect import macvtap_wiring, nft
from ovn_metadata.errors import HostError
from ovn_metadata.host import helper
from ovn_metadata.host.links import NIC_MARK, Link
from ovn_metadata.model import Unservable
from ovn_metadata.store.directory.instances import InstanceDirectory
from ovn_metadata.store.instance import Instance, Nic

MAC, MAC2 = "52:54:00:00:00:01", "52:54:00:00:00:02"
ONE, TWO = (f"{digit * 8}-0000-4000-8000-000000000000" for digit in "12")
SMBIOS = ["-smbios", "type=1,product=OpenStack Nova"]


def added(given, *handovers):
    command = qemu.command(given, handovers or [qemu.Handover(Nic(MAC), [7], [])])
    assert command[: len(given)] == given
    return command[len(given) :]


def test_qemu_gets_queues_vhost_the_mtu_and_the_promised_slot():
    placed = Nic(MAC2, mtu=9000, bus="pci", address="0000:00:1a.0")
    assert " ".join(
        added(["kvm"], qemu.Handover(Nic(MAC), [3], [4]), qemu.Handover(placed, [5, 6], [7, 8]))
    ) == (
        "-netdev tap,id=macvtap1,fds=5:6,vhost=on,vhostfds=7:8 -device virtio-net-pci,"
        f"netdev=macvtap1,mac={MAC2},mq=on,vectors=6,host_mtu=9000,addr=0x1a "
        "-netdev tap,id=macvtap0,fd=3,vhost=on,vhostfd=4 "
        f"-device virtio-net-pci,netdev=macvtap0,mac={MAC} {' '.join(SMBIOS)}"
    )


def test_qemu_ids_avoid_the_commands_own_and_other_buses_are_left_to_it():
    nic = Nic(MAC, bus="pci", address="0000:01:00.0")
    assert added(["kvm", "-netdev", "user,id=macvtap0"], qemu.Handover(nic, [3], []))[1:4:2] == [
        "tap,id=macvtap1,fd=3",
        f"virtio-net-pci,netdev=macvtap1,mac={MAC}",
    ]


@pytest.mark.parametrize(
    ("given", "is_added"),
    [
        ("qemu-system-aarch64", True),
        ("kvm -smbios type=0,vendor=x", True),
        ("kvm -smbios type=2,product=board", True),
        ("kvm -smbios type=1,serial=a,,product=b", True),
        ("kvm -smbios type=1,product=Mine", False),
        ("kvm --smbios product=Mine,type=1", False),
        ("kvm -smbios file=tables.bin", False),
        ("numactl -l /usr/bin/qemu-system-ppc64", False),
    ],
)
def test_the_product_name_is_added_unless_set_or_impossible(given, is_added):
    assert (added(given.split())[-2:] == SMBIOS) == is_added


@pytest.mark.parametrize(
    ("given", "model"),
    [("qemu-system-s390x", "virtio-net-ccw"), ("kvm -M microvm,pit=off", "virtio-net-device")],
)
def test_a_machine_without_pci_gets_its_own_kind_of_nic(given, model):
    assert added(given.split())[3] == f"{model},netdev=macvtap0,mac={MAC}"


def link(index, **fields):
    plain = Link(
        index, f"tap{index}", "macvtap", MAC, 1500, True, True, "", 0, 0, 2, None, "bridge"
    )
    return plain._replace(**fields)


def answered(*links, first_macs=None, files_are_sound=True):
    """Return, by attachment, the instance whose data it gets, or None if it is refused."""
    claims = {MAC: source.Claim(Instance(ONE)), MAC2: source.Claim()}
    attachments = source.plan(links, claims, first_macs or {}, files_are_sound=files_are_sound)
    return {
        attachment.id: None
        if attachment.ports[0].refusal or isinstance(attachment, Unservable)
        else port.instance
        for attachment in attachments.values()
        for port in attachment.ports
    }


def test_of_two_links_with_one_mac_only_the_better_proven_is_answered():
    assert answered(link(5), link(6)) == {"if5": None, "if6": None}
    assert answered(link(5), link(6, up=False)) == {"if5": ONE, "if6": None}
    assert answered(link(5), link(6), first_macs={6: MAC}) == {"if5": None, "if6": ONE}
    ours = link(5, alias=NIC_MARK + ONE)
    assert answered(ours, link(6), first_macs={6: MAC}) == {"if5": ONE, "if6": None}


def test_a_link_is_refused_if_made_for_another_or_changed_or_in_source_mode():
    assert answered(link(5, alias=NIC_MARK + TWO)) == {"if5": None}
    assert answered(link(5), first_macs={5: MAC2}) == {"if5": None}
    assert answered(link(5, mac=MAC2), first_macs={5: MAC}) == {"if5": None}
    assert answered(link(5, mode="source")) == {"if5": None}


def test_a_strangers_link_is_left_alone_unless_its_file_may_be_the_broken_one():
    known = {"first_macs": {5: MAC2}}
    assert answered(link(5, mac=MAC2), files_are_sound=False) == {}
    assert answered(link(5, mac=MAC2), **known) == {}
    assert answered(link(5, mac=MAC2), **known, files_are_sound=False) == {"if5": None}


@pytest.mark.parametrize(
    ("first", "second", "owner", "in_doubt"),
    [
        ({"macvtap": {}}, {}, ONE, False),
        ({}, {"port": "p"}, ONE, False),
        ({"port": "o"}, {"port": "p"}, None, False),
        ({}, {}, None, True),
        ({"macvtap": {}}, {"macvtap": {}}, None, True),
    ],
)
def test_a_mac_in_two_files(tmp_path, first, second, owner, in_doubt):
    for instance, nic in [(ONE, first), (TWO, second)]:
        content = {"id": instance, "nics": [{"mac": MAC, **nic}]}
        (tmp_path / f"{instance}.json").write_text(json.dumps(content))
    claim = source.claims(InstanceDirectory(tmp_path).load(), [MAC])[MAC]
    assert (claim.instance and claim.instance.id, bool(claim.doubt)) == (owner, in_doubt)


def test_first_macs_last_until_a_reboot_and_a_damaged_file_is_ignored(tmp_path):
    path = tmp_path / "macs.json"
    source.FirstMacs(path).update({5: MAC})
    assert source.FirstMacs(path).by_index == {5: MAC}
    for content in [json.dumps(json.loads(path.read_text()) | {"boot": "earlier"}), "[", "[]"]:
        path.write_text(content)
        assert source.FirstMacs(path).by_index == {}


@pytest.mark.parametrize(
    "nic", [(0, MAC), (nft.MAX_INDEX + 1, MAC), ("5", MAC), (True, MAC), (5, f"{MAC} accept")]
)
def test_the_entry_points_take_nothing_but_an_index_and_a_mac(monkeypatch, nic):
    monkeypatch.setattr(helper.CONTEXT, "client_mode", False)
    with pytest.raises(HostError, match="is not a"):
        macvtap_wiring.faults_in_macvtap_namespace([nic])
