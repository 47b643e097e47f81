"""Gives network data to cloud-init's converter and renderers, and prints the files that they write.

Standard input is a JSON object of network data by name. The guest's NICs are eth0, eth1 and so on.
"""

import json
import sys
import tempfile
from pathlib import Path

from cloudinit.net import eni, netplan, network_manager, network_state
from cloudinit.sources.helpers import openstack

from ovn_metadata.sandbox import seal

RENDERERS = {"netplan": netplan, "eni": eni, "nm": network_manager}


def convert(data):
    macs = [link["ethernet_mac_address"] for link in data["links"] if link["type"] != "vlan"]
    names = {mac: f"eth{number}" for number, mac in enumerate(macs)}
    return openstack.convert_net_json(json.loads(json.dumps(data)), names)


def render(data, module):
    state = network_state.parse_net_config_data(convert(data), skip_broken=False)
    with tempfile.TemporaryDirectory() as root:
        # The default is absolute in newer releases, and so would not be below `root`.
        renderer = module.Renderer({"netplan_path": "50-cloud-init.yaml"})
        renderer.render_network_state(state, target=root)
        return {path.name: path.read_text() for path in Path(root).rglob("*") if path.is_file()}


if __name__ == "__main__":
    seal.require()
    json.dump(
        {
            name: {kind: render(data, module) for kind, module in RENDERERS.items()}
            | {"config": convert(data)}
            for name, data in json.load(sys.stdin).items()
        },
        sys.stdout,
    )
