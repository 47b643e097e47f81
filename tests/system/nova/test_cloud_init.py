"""Real cloud-init in a guest must make the same of Nova and of the store, through the agent."""

import re
from concurrent import futures

import pytest

from ovn_metadata.sandbox.machine import wait
from tests.drive_image import unpack
from tests.system.nova.cloud_init import GENERATIONS, read
from tests.system.nova.conftest import NOVA_PORT, wait_listening
from tests.system.nova.instances import BARE, FULL, KEY, USER_DATA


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


@pytest.mark.parametrize("generation", GENERATIONS)
def test_the_openstack_source_reads_the_instance(backend, guests, tmp_path, generation):
    check_openstack(read(guests[0], "OpenStack", tmp_path, generation))


@pytest.mark.parametrize("backend", ["nova"], indirect=True)
def test_a_boot_is_whole_though_nova_dies_in_mid_crawl(
    backend, host, nova, agent, guests, tmp_path
):
    daemon = host.daemons["nova"]
    agent.restart()  # which forgets the guest's last good answers
    guests[1].wait_served()
    (nova / "die-at-user-data").touch()
    with futures.ThreadPoolExecutor() as pool:
        boot = pool.submit(read, guests[0], "OpenStack", tmp_path)
        wait(lambda: not daemon.is_running(), "Nova to die")
        assert not futures.wait([boot], timeout=8).done  # cloud-init's own retries last 5 s
        daemon.start()
        wait_listening(daemon, NOVA_PORT)
    check_openstack(boot.result())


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
