import json

import pytest

from ovn_metadata.libvirt import domain
from tests.pci_machines import PC, Q35
from tests.unit.store.samples import ID


def buses(xml):
    found = domain.parse(xml.encode(), "")
    return [disk["address"] and int(disk["address"][5:7], 16) for disk in found.disks], found


@pytest.mark.parametrize("machine", [PC, Q35], ids=["pc", "q35"])
def test_a_disk_behind_a_bridge_has_the_guests_bus_number(machine):
    assert buses(machine.xml())[0] == machine.buses


@pytest.mark.parametrize(
    "xml",
    [
        PC.xml("ppc64le"),
        PC.xml().replace("<address type='pci' bus='0' slot='9' function='0'/>", ""),
        PC._replace(controllers=PC.controllers[:2]).xml(),
    ],
    ids=["another firmware", "not placed", "not declared"],
)
def test_where_that_is_not_sure_it_has_no_address_and_needs_a_serial(xml):
    numbers, found = buses(xml)
    assert numbers == [0, None, None, None]
    assert "give it a <serial>" in found.warnings[0]


def test_a_file_that_has_the_indexes_is_corrected_and_keeps_its_tags(tool, folder, tmp_path):
    disks = [{"address": f"{bus:02x}:{slot:02x}.0", "tags": f"t{bus}"} for bus, slot in Q35.disks]
    (folder / "a.json").write_text(json.dumps({"id": ID, "disks": disks}))
    (tmp_path / "a.xml").write_text(Q35.xml())
    for _ in range(2):
        tool("instance import-libvirt", tmp_path / "a.xml")
        shown = tool("instance show web1 --format json").json["disks"]
        assert [int(disk["address"][5:7], 16) for disk in shown] == Q35.buses
        assert [disk["tags"] for disk in shown] == [[disk["tags"]] for disk in disks]


@pytest.mark.parametrize(("arch", "advice"), [("s390x", "ci.ds="), ("x86_64", "<sysinfo")])
def test_the_advice_on_making_a_guest_ask_suits_its_machine(tool, tmp_path, arch, advice):
    (tmp_path / "a.xml").write_text(PC.xml(arch))
    warned = tool("instance import-libvirt", tmp_path / "a.xml").err
    assert [each for each in ["ci.ds=", "<sysinfo"] if each in warned] == [advice]
