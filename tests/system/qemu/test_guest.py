"""A real Linux guest, under QEMU's software emulation, started by `macvtap exec`."""

import json
import random

import pytest

from ovn_metadata.config.options import MACVTAP_MODES
from ovn_metadata.sandbox.lan import Lan
from tests.functional.rigs.macvtap import start_agent
from tests.system.qemu import image

INSTANCE = "11111111-1111-4111-8111-111111111111"
# As long as Nova's, which virtio-blk cuts to 20 characters.
LOGS, DATABASE = "5c1e0a52-7d0b-4c59-9d3e-0123456789ab", "e9b7f3d4-2a61-4f08-8c77-ba9876543210"
USER_DATA = random.Random(0).randbytes(150_000).hex()  # many segments, which the host offloads
QEMU = f"""
    qemu-system-x86_64 -accel tcg -smp 2 -m 256 -nodefaults -display none -serial stdio -no-reboot
    -drive file={{directory}}/logs.img,format=raw,if=none,id=logs
    -device virtio-blk-pci,drive=logs,addr=0x6,serial={LOGS}
    -device virtio-scsi-pci,addr=0x7
    -drive file={{directory}}/database.img,format=raw,if=none,id=database
    -device scsi-hd,drive=database,scsi-id=2,serial={DATABASE},device_id=database"""


def test_a_guest_fetches_its_metadata_in_every_mode_and_finds_its_tagged_devices(agent, need):
    need("qemu-system-x86_64", "nft")
    if not image.INITRD.exists():
        pytest.skip("there is no guest image; run 'tox -e qemu'")
    host, lan = agent.host, Lan(agent.host)
    # The guest numbers its NICs by slot, which here is against the order of the file.
    nics = [
        {
            "mac": f"52:54:00:12:34:0{number}",
            "tags": [mode],
            "bus": "pci",
            "address": f"0000:00:1{number}.0",
            "macvtap": {"link": lan.add_lower(), "mode": mode, "queues": 1 + number % 2},
        }
        for number, mode in enumerate(MACVTAP_MODES)
    ]
    agent.write_instance(
        {
            "id": INSTANCE,
            "name": "web1",
            "user_data": USER_DATA,
            "nics": nics[::-1],
            "disks": [
                {"serial": LOGS, "bus": "pci", "address": "0000:00:06.0", "tags": ["logs"]},
                {"serial": DATABASE, "bus": "scsi", "address": "0:0:2:0", "tags": ["database"]},
            ],
        }
    )
    start_agent(agent, {"metadata.backend": "local"})
    host.run(f"cd {host.directory}; truncate -s 16M logs.img database.img")

    command = [
        *QEMU.format(directory=host.directory).split(),
        "-kernel",
        image.KERNEL,
        "-initrd",
        image.INITRD,
        "-append",
        "console=ttyS0 quiet panic=-1 no_timer_check",
    ]
    console = host.run(agent.tool_argv("macvtap", "exec", "web1", "--", *command), timeout_s=240)

    print(console)
    seen = host.directory / "seen"
    seen.mkdir()
    host.run(["tar", "-xf", host.directory / "logs.img", "-C", seen])
    assert (seen / "product_name").read_text() == "OpenStack Nova\n"
    assert (seen / "product_uuid").read_text() == f"{INSTANCE}\n"
    for number, nic in enumerate(nics):
        assert json.loads((seen / f"eth{number}.json").read_text())["uuid"] == INSTANCE
        assert (seen / f"eth{number}.user_data").read_text() == USER_DATA
        assert (seen / f"eth{number}.queues").read_text().count("rx-") == nic["macvtap"]["queues"]
        assert any(frame[6:12].hex(":") == nic["mac"] for frame in lan.frames())
    tagged = json.loads(
        host.run(
            [
                "ovn-metadata-tag-devices",
                "--sysfs",
                seen / "sys",
                "--file",
                seen / "eth0.json",
                "--dry-run",
                "--format",
                "json",
            ]
        )
    )["devices"]
    assert {device["tags"][0]: device["name"] for device in tagged} == {
        "bridge": "eth0",
        "vepa": "eth1",
        "private": "eth2",
        "passthru": "eth3",
        "logs": "vda",
        "database": "sda",
    }

    assert lan.metadata_frames() == []
    assert json.loads(agent.tool("macvtap", "list", "--format", "json").stdout) == {"nics": []}
    lan.close()
