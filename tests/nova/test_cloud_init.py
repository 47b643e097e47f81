"""Real cloud-init in a guest must make the same of Nova and of the store, through the agent."""

import json
import re
import sys
from pathlib import Path

import pytest

from tests.drive_image import unpack
from tests.nova.instances import BARE, FULL, KEY, USER_DATA

# In a container, cloud-init ignores the machine's DMI and goes by the environment of process 1.
AS_A_NOVA_GUEST = [
    "unshare",
    "--mount",
    "sh",
    "-ec",
    r"""
    printf 'container=sandbox\0product_name=OpenStack Nova\0' >/run/tmp/environ
    mount --bind /run/tmp/environ /proc/1/environ
    for path in /etc /var; do mount --bind -o ro $path $path; done
    exec "$@"
    """,
    "sh",
    "env",
    "no_proxy=*",
    f"PYTHONPATH={sys.prefix}/cloud-init",
]


def read(guest, source, directory):
    script = Path(__file__).with_name("real_cloud_init.py")
    return json.loads(guest.run([*AS_A_NOVA_GUEST, sys.executable, script, source, directory]))


def check_common(found):
    assert (found["hostname"], found["zone"], found["keys"]) == ("web1.example.org", "rack1", [KEY])
    assert bytes.fromhex(found["user_data"]) == USER_DATA
    assert found["parts"] == ["#cloud-config\nruncmd: [date]\n"]


def check_openstack(found):
    check_common(found)
    assert found["id"] == FULL["id"]
    assert found["devices"] == [
        {
            "type": "nic",
            "mac": "fa:16:3e:aa:00:01",
            "bus": "pci",
            "address": "0000:00:05.0",
            "vlan": 100,
            "vf_trusted": False,
            "tags": ["front end"],
        },
        *({"type": "disk", "address": "none", **disk} for disk in FULL["disks"]),
    ]
    link, *servers = found["network"]["config"]
    assert (link["name"], link["mac_address"], link["mtu"]) == ("eth0", "fa:16:3e:aa:00:01", 1442)
    assert [(each["type"], each["address"], each["netmask"]) for each in link["subnets"]] == [
        ("static", "10.0.0.11", "255.255.255.0"),
        ("static6", "fd00::11", "ffff:ffff:ffff:ffff::"),
    ]
    assert [(each["network"], each["gateway"]) for each in link["subnets"][0]["routes"]][:2] == [
        ("0.0.0.0", "10.0.0.1"),
        ("10.9.0.0", "10.0.0.9"),
    ]
    assert [each["address"] for each in servers] == ["10.0.0.53", "fd00::53"]


def test_the_openstack_source_reads_the_instance(backend, guests, tmp_path):
    check_openstack(read(guests[0], "OpenStack", tmp_path))


def test_the_ec2_source_reads_the_instance(backend, guests, tmp_path):
    found = read(guests[0], "Ec2", tmp_path)
    check_common(found)
    assert re.fullmatch("i-[0-9a-f]{8}", found["id"])


def test_a_neighbour_with_no_keys_or_user_data_gets_none(backend, guests, tmp_path):
    found = read(guests[1], "OpenStack", tmp_path)
    assert (found["id"], found["keys"], found["user_data"]) == (BARE["id"], [], "")


@pytest.mark.parametrize("maker", ["nova", "iso9660", "vfat"])
def test_the_config_drive_source_reads_the_instance(nova, agent, guests, tmp_path, maker):
    image = nova / f"{FULL['id']}.iso" if maker == "nova" else tmp_path / "drive"
    if maker != "nova":
        agent.host.run(agent.tool_argv("config-drive", FULL["id"], image, "--filesystem", maker))
    unpack(image, tmp_path / "seed/config_drive")
    check_openstack(read(guests[0], "ConfigDrive", tmp_path))
