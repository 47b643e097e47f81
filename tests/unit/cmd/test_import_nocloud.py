import dataclasses
import os

import pytest

from ovn_metadata.store.format import instance_file
from ovn_metadata.store.instance import Nic, Route, Vlan
from ovn_metadata.store.views import config_drive
from tests.unit.store.samples import KEY

MAC = "52:54:00:12:34:00"  # YAML 1.1 takes this for a number
VERSION_1 = f"""network:
  version: 1
  config:
    - type: physical
      name: lan
      mac_address: {MAC}
      mtu: 1400
      subnets:
        - type: static
          address: 192.0.2.10
          netmask: 255.255.255.0
          gateway: 192.0.2.1
          control: auto
        - {{type: static6, address: "2001:db8::10", netmask: "ffff:ffff:ffff:ffff::"}}
    - {{type: route, destination: 10.0.0.0/8, gateway: 192.0.2.2, metric: 5}}
    - {{type: nameserver, address: [192.0.2.53], search: example.org, interface: lan}}
    - {{type: vlan, name: lan.7, vlan_link: lan, vlan_id: 7, subnets: [{{type: dhcp}}]}}
"""
VERSION_2 = f"""version: 2
renderer: networkd
ethernets:
  lan:
    match: {{macaddress: {MAC}}}
    set-name: lan
    dhcp4: no
    optional: true
    mtu: 1400
    addresses: [192.0.2.10/24, "2001:db8::10/64"]
    gateway4: 192.0.2.1
    routes: [{{to: 10.0.0.0/8, via: 192.0.2.2, metric: 5}}]
    nameservers: {{addresses: [192.0.2.53], search: [example.org]}}
vlans:
  lan.7: {{id: 7, link: lan, dhcp4: True}}
"""
NIC = Nic(
    MAC,
    name="lan",
    addresses=("192.0.2.10/24", "2001:db8::10/64"),
    gateway=("192.0.2.1",),
    routes=(Route("10.0.0.0/8", "192.0.2.2", 5),),
    dns=("192.0.2.53",),
    search=("example.org",),
    mtu=1400,
    vlans=(Vlan(7, dhcp=True),),
)
SEED = {
    "meta-data": f"instance-id: iid-1\nlocal-hostname: a.example\npublic-keys: [{KEY}]\nrack: 4\n",
    "user-data": "#cloud-config\r\nmotd: grüß",
    "vendor-data": "#cloud-config\ntimezone: UTC\n",
}


@pytest.fixture
def run(tool, tmp_path):
    def import_seed(files, flags="", as_iso=False):
        seed, encoded = tmp_path / "seed", {name: text.encode() for name, text in files.items()}
        if as_iso:
            seed.write_bytes(config_drive.iso9660(encoded))
        else:
            seed.mkdir()
            for name, content in encoded.items():
                (seed / name).write_bytes(content)
        return tool(f"instance import-nocloud a {flags}", seed)

    return import_seed


@pytest.mark.parametrize("as_iso", [False, True])
@pytest.mark.parametrize("network", [VERSION_1, VERSION_2], ids=["v1", "v2"])
def test_a_seed_is_carried_whole(run, folder, network, as_iso):
    assert run({**SEED, "network-config": network}, as_iso=as_iso).status == 0
    assert "mtu: 1400" in (folder / "a.yaml").read_text()
    made = instance_file.read(str(folder / "a.yaml"))
    assert (made.id, made.name, made.hostname, made.meta) == (
        "iid-1",
        "a",
        "a.example",
        {"rack": "4"},
    )
    assert (made.user_data.decode(), made.vendor_data) == (SEED["user-data"], SEED["vendor-data"])
    assert (list(made.public_keys.values()), made.nics) == ([KEY], (NIC,))


@pytest.mark.parametrize(
    ("settings", "fields"),
    [
        ("dhcp4: true", {"dhcp": True}),
        ("dhcp4: false", {"dhcp": False}),
        ("dhcp4: true, dhcp6: true", {"dhcp": True, "dhcp6": True}),
        ("dhcp6: true", {"dhcp": False, "dhcp6": True}),
        ("dhcp4: true, addresses: ['fd00::2/64']", {"dhcp": True, "addresses": ("fd00::2/64",)}),
    ],
)
def test_dhcp_stays_as_it_was(run, folder, settings, fields):
    network = f"version: 2\nethernets: {{eth0: {{{settings}}}}}"
    assert run({"meta-data": "", "network-config": network}, f"--mac {MAC}").status == 0
    made = instance_file.read(str(folder / "a.yaml"))
    assert (made.id, made.nics) == ("nocloud", (dataclasses.replace(Nic(MAC), **fields),))


def test_each_setting_that_would_be_lost_is_named(run, folder):
    network = VERSION_2.replace("dhcp4: no", "dhcp4: yes\n    dhcp4-overrides: {use-dns: no}")
    meta = "seedfrom: http://x/\nnetwork-interfaces: auto eth0\nrack: 4"
    user = "## template: jinja\n#cloud-config\nfqdn: {{ ds.meta_data.rack }}"
    files = {"meta-data": meta, "user-data": user, "network-config": network + "bonds: {b: {}}"}
    result = run(files)
    assert (result.status, os.listdir(folder)) == (2, [])
    for name in [
        "seedfrom",
        "network-interfaces",
        "rack",
        "bonds",
        "dhcp4-overrides",
        "DHCP beside",
    ]:
        assert name in result.err


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"user-data": ""}, "no file named meta-data"),
        ({"meta-data": "", "user-data.yaml": "x"}, "rename it to user-data"),
        ({"meta-data": "a: b\n c: d"}, "meta-data:2: not valid YAML"),
        ({"meta-data": "- a"}, "expected lines"),
        ({"meta-data": "", "network-config": "config: disabled"}, "version 1 or 2"),
        (
            {"meta-data": "", "network-config": VERSION_2.replace(".10/24", ".300/24")},
            "192.0.2.300",
        ),
        (
            {"meta-data": "", "network-config": "{version: 2, ethernets: {a: , b: }}"},
            "without a MAC",
        ),
    ],
)
def test_a_bad_seed_is_refused_with_its_cause(run, folder, files, cause):
    result = run(files)
    assert (result.status, os.listdir(folder)) == (2, []) and cause in result.err


def test_a_file_that_is_no_iso_is_refused(tool, config):
    assert "neither a folder nor an ISO" in tool("instance import-nocloud a", config).err
