import json
from importlib import resources

import jsonschema
import pytest

from tests.device_examples import KVM, LXC, XEN, disk, nic

SCHEMA = json.loads((resources.files("ovn_metadata.guest") / "devices.schema.json").read_text())


def is_valid(*devices):
    return jsonschema.Draft7Validator(SCHEMA).is_valid({"uuid": "x", "devices": list(devices)})


def test_the_schema_is_itself_valid():
    jsonschema.validators.validator_for(SCHEMA).check_schema(SCHEMA)


@pytest.mark.parametrize("devices", [KVM, XEN, LXC, []])
def test_the_specifications_examples_are_accepted(devices):
    assert is_valid(*devices)


# The schema is append-only: add to this list, and never take from it.
@pytest.mark.parametrize(
    "device",
    [
        nic("pci", "a", address="0000:00:05.0", vlan=100, vf_trusted=False),
        nic("pci", "a", field_of_the_future=[1]),
        {"type": "nic", "bus": "none", "address": "none", "mac": "FA:16:3E:00:00:01"},
        disk("scsi", "any text: é/\n", address="none", serial=None, path=None),
        disk("usb", "a", address="0:1"),
        disk("usb", "a", address="0:1.2"),
        disk("xen", "a", address="000100"),
        {"type": "share", "bus": "none", "address": "none", "share_id": "1", "tag": "a"},
    ],
)
def test_what_was_once_accepted_stays_accepted(device):
    assert is_valid(device)


@pytest.mark.parametrize(
    "device",
    [
        "nic",
        {"type": "nic", "bus": "pci"},
        {"type": "disk"},
        {"bus": "pci"},
        nic("pci", "a", mac="fa:16"),
        nic("pci", "a", vlan="100"),
        nic("pci", "a", tags="a"),
        nic("pci", "a", tags=[1]),
        disk("isa", "a"),
        disk("pci", "a", address="1:0:2:0"),
        disk("pci", "a", address="0000:00:05x0"),
        disk("scsi", "a", address="0000:00:05.0"),
        disk("ide", "a", address="0:2"),
        disk("usb", "a", address="1"),
        disk("xen", "a", address=0),
        disk("pci", "a", serial=123),
    ],
)
def test_a_malformed_device_is_refused(device):
    assert not is_valid(device)
