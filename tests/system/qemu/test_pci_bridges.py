"""A real guest finds each disk behind PCI bridges by the address that the import worked out."""

import json

import pytest

from tests.pci_machines import PC, Q35
from tests.system.qemu import image

QEMU = "qemu-system-x86_64 -accel tcg -m 256 -nodefaults -display none -serial stdio -no-reboot"


@pytest.mark.parametrize("machine", [PC, Q35], ids=["pc", "q35"])
def test_each_disk_is_found_by_its_tag(agent, need, machine):
    need("qemu-system-x86_64")
    if not image.INITRD.exists():
        pytest.skip("there is no guest image; run 'tox -e qemu'")
    host, directory = agent.host, agent.host.directory
    host.run(agent.tool_argv("instance", "import-libvirt"), stdin=machine.xml())
    shown = json.loads(host.run(agent.tool_argv("instance", "show", "web1", "--format", "json")))
    command = [*QEMU.split(), "-machine", machine.type, "-kernel", image.KERNEL]
    command += ["-initrd", image.INITRD, "-append", "console=ttyS0 quiet panic=-1 no_timer_check"]
    for number, disk in enumerate(shown["disks"]):
        tagging = f"device attach web1 disk --address {disk['address']} --tag d{number}"
        host.run(agent.tool_argv(*tagging.split()))
        host.run(["truncate", "-s", "64M", directory / f"d{number}"])
        command += ["-drive", f"file={directory}/d{number},format=raw,if=none,id=d{number}"]
    host.run(agent.tool_argv("config-drive", "web1", directory / "drive"))
    # The guest waits for a SCSI disk, and leaves its sysfs on the first virtio disk that it found.
    command += ["-drive", f"file={directory}/drive,format=raw,if=none,id=drive"]
    for device in ["virtio-scsi-pci,addr=0x7", "scsi-hd,drive=drive", *machine.qemu_devices()]:
        command += ["-device", device]
    print(host.run(command, timeout_s=240))

    seen = directory / "seen"
    seen.mkdir()
    host.run(["tar", "-xf", directory / "d0", "-C", seen])
    options = f"--sysfs {seen}/sys --config-drive {directory}/drive --dry-run --format json"
    found = json.loads(host.run(["ovn-metadata-tag-devices", *options.split()]))["devices"]
    serials = [(seen / f"sys{each['devpath']}/serial").read_text() for each in found]
    assert serials == [f"d{number}" for number in range(len(machine.disks))]
    assert [(each["tags"], each["matched_by"]) for each in found] == [
        ([serial], "address") for serial in serials
    ]
