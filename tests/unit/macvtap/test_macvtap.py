"""The arguments that give QEMU its macvtap NICs."""

import pytest

from ovn_metadata.macvtap import qemu
from ovn_metadata.store.instance import Nic

MAC, MAC2 = "52:54:00:00:00:01", "52:54:00:00:00:02"
SMBIOS = ["-smbios", "type=1,product=OpenStack Nova"]


def added(given, *handovers, instance="web1"):
    command = qemu.command(given, handovers or [qemu.Handover(Nic(MAC), [7], [])], instance)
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


@pytest.mark.parametrize(
    ("given", "is_added"),
    [("kvm", True), ("kvm --uuid mine", False), ("kvm -smbios type=1,uuid=mine", False)],
)
def test_an_id_that_is_a_uuid_is_passed_unless_the_command_has_one(given, is_added):
    uuid = "11111111-1111-4111-8111-111111111111"
    assert (f"-uuid {uuid}" in " ".join(added(given.split(), instance=uuid))) == is_added
