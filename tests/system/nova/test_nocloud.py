"""Real cloud-init writes the same netplan for a seed, and for the instance imported from it."""

import json
import re
import sys

import pytest
import yaml

from ovn_metadata.store.editing import edit, nocloud
from ovn_metadata.store.views import network_data
from tests.system.nova.cloud_init import NEW, as_a_nova_guest
from tests.unit.cmd.test_import_nocloud import MAC, VERSION_1, VERSION_2

OTHER = "52:54:00:ab:cd:02"
SEEDS = {
    # For netplan, cloud-init drops a route outside a subnet, and one interface's name servers.
    "version 1": re.sub(r".*type: route.*\n|, interface: lan", "", VERSION_1),
    "version 2": VERSION_2,
    "two NICs": f"""version: 1
config:
  - {{type: physical, name: wan, mac_address: '{MAC}', subnets: [{{type: dhcp4}}, {{type: dhcp6}}]}}
  - type: physical
    name: lan
    mac_address: '{OTHER}'
    subnets:
      - type: static
        address: 10.1.0.2
        dns_nameservers: [10.1.0.53]
        routes: [{{network: 10.9.0.0, netmask: 255.255.0.0, gateway: 10.1.0.9}}]
""",
    "a gateway off the subnet": f"""version: 2
ethernets:
  wan:
    match: {{macaddress: '{MAC}'}}
    set-name: wan
    addresses: [203.0.113.7/32, 'fd00::2/64']
    routes: [{{to: default, via: 192.0.2.1, on-link: true}}, {{to: '::/0', via: 'fe80::1'}}]
""",
}
RENDER = f"""
import json, sys, tempfile, pathlib
from cloudinit.net import netplan, network_state
from cloudinit.sources.helpers import openstack

def render(config):
    with tempfile.TemporaryDirectory() as root:
        renderer = netplan.Renderer({{"netplan_path": "out"}})
        state = network_state.parse_net_config_data(config, skip_broken=False, renderer=renderer)
        renderer.render_network_state(state, target=root)
        return pathlib.Path(root, "out").read_text()

seed, data = json.load(sys.stdin)
names = {{"{MAC}": "eth0", "{OTHER}": "eth1"}}
print(json.dumps([render(seed), render(openstack.convert_net_json(data, names))]))
"""


def links(netplan):
    network = yaml.safe_load(netplan)["network"]
    return {
        name: link(keys) for name, keys in (network["ethernets"] | network.get("vlans", {})).items()
    }


def link(keys):
    routes = [{"to": "default", "via": keys[key]} for key in keys if key.startswith("gateway")]
    return {
        **{key: keys.get(key) or None for key in ["match", "dhcp4", "dhcp6", "mtu", "id", "link"]},
        "addresses": set(keys.get("addresses", ())),
        "nameservers": {
            key: set(each) for key, each in keys.get("nameservers", {}).items() if each
        },
        "routes": {
            (
                "default" if each["to"].endswith("/0") else each["to"],
                each["via"],
                each.get("metric"),
            )
            for each in routes + keys.get("routes", [])
            if each["via"] != "0.0.0.0"  # we add these, to the metadata address and a far gateway
        },
    }


@pytest.mark.parametrize("name", SEEDS)
def test_the_guest_gets_the_network_of_its_seed(host, tmp_path, name):
    (tmp_path / "meta-data").touch()
    (tmp_path / "network-config").write_text(SEEDS[name])
    instance = edit.Edit("a.yaml", nocloud.read(str(tmp_path))).before
    seed = yaml.safe_load(SEEDS[name].replace(f" {MAC}", f" '{MAC}'"))
    given = json.dumps([seed.get("network", seed), network_data.describe(instance)])
    command = [*as_a_nova_guest(NEW), sys.executable, "-c", RENDER]
    before, after = map(links, json.loads(host.run(command, stdin=given, timeout_s=120)))
    assert after == before and any(each["addresses"] for each in before.values())
