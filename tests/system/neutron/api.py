"""neutron-server on MariaDB and the sandbox's OVN, and what a tenant does through its API."""

import json
import sys
import urllib.error
import urllib.request
from pathlib import Path

from ovn_metadata.model import METADATA_IPV4
from ovn_metadata.sandbox.ports import Network, Port, new_id
from tests.system.nova.conftest import wait_listening

API_PORT, DATABASE_PORT = 9696, 3306
PROJECT = "22222222222242228222222222222222"
AGENT_DOWN_TIME_S = 8  # the server pings its agents twice in that time, if they are listed

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Neutron:
    def __init__(self, cloud):
        self.cloud, host = cloud, cloud.host
        directory = host.directory / "neutron-server"
        (directory / "mariadb/neutron").mkdir(parents=True)
        mariadb = f"""exec mariadbd --no-defaults --user=root --skip-grant-tables \
            --datadir={directory}/mariadb --socket={directory}/mariadb.sock \
            --bind-address=127.0.0.1 --innodb-log-file-size=8M --character-set-server=utf8mb3"""
        wait_listening(host.spawn("mariadb", mariadb), DATABASE_PORT)
        (directory / "neutron.conf").write_text(f"""
[DEFAULT]
state_path = {directory}
api_paste_config = {sys.prefix}/etc/neutron/api-paste.ini
auth_strategy = noauth
transport_url = fake:/
rpc_workers = 0
core_plugin = ml2
service_plugins = trunk
notify_nova_on_port_status_changes = false
notify_nova_on_port_data_changes = false
agent_down_time = {AGENT_DOWN_TIME_S}
[oslo_concurrency]
lock_path = {directory}
[database]
connection = mysql+pymysql://root@127.0.0.1:{DATABASE_PORT}/neutron
[ml2]
mechanism_drivers = ovn
type_drivers = geneve
project_network_types = geneve
extension_drivers = port_security
[ml2_type_geneve]
vni_ranges = 1:100
max_header_size = 38
[ovn]
ovn_nb_connection = {cloud.nb.address}
ovn_sb_connection = {cloud.sb.address}
ovn_metadata_enabled = true
""")
        script = Path(__file__).with_name("real_neutron.py")
        command = [
            sys.executable,
            script,
            str(API_PORT),
            "--config-file",
            directory / "neutron.conf",
        ]
        wait_listening(host.spawn("neutron-server", command), API_PORT)

    def call(self, method, path, body=None):
        request = urllib.request.Request(
            f"http://127.0.0.1:{API_PORT}/v2.0/{path}",
            body and json.dumps(body).encode(),
            {"Content-Type": "application/json"},
            method=method,
        )
        try:
            with _direct.open(request, timeout=120) as reply:
                return json.loads(reply.read() or "{}")
        except urllib.error.HTTPError as error:
            raise AssertionError(f"{method} {path}: {error.code} {error.read()}") from None

    def create(self, kind, **fields):
        body = {kind: {"project_id": PROJECT, **fields}}
        return self.call("POST", f"{kind.replace('_', '-')}s", body)[kind]

    def add_network(self, cidr):
        made = self.create("network")
        self.create("subnet", network_id=made["id"], cidr=cidr, ip_version=4)
        network = Network([cidr], made["mtu"], made["id"])
        [localport] = self.call("GET", f"ports?network_id={network.id}")["ports"]
        network.localport = _as_port(localport, network)
        return network

    def add_security_group(self):
        """Stateless, for the userspace connection tracker of Open vSwitch 3.1.0 can crash."""
        group = self.create("security_group", stateful=False)["id"]
        for direction in ("egress", "ingress"):
            self.allow_metadata(group, direction)
        return group

    def allow_metadata(self, group, direction):
        rule = {"protocol": "tcp", "remote_ip_prefix": f"{METADATA_IPV4}/32"}
        self.create("security_group_rule", security_group_id=group, direction=direction, **rule)

    def add_port(self, network, number, **fields):
        fixed = [{"ip_address": network.ip(number)}]
        return _as_port(
            self.create("port", network_id=network.id, fixed_ips=fixed, **fields), network
        )

    def add_instance_port(self, network, number, group, **fields):
        """Add a port, and bind it as Nova does."""
        bound = {"binding:host_id": self.cloud.host.name, "device_owner": "compute:nova"}
        return self.add_port(
            network, number, device_id=new_id(), security_groups=[group], **bound, **fields
        )

    def agents(self):
        """Return `openstack network agent list`, by id."""
        return {each["id"]: each for each in self.call("GET", "agents")["agents"]}


def _as_port(described, network):
    length = network.cidrs[0].partition("/")[2]
    cidrs = [f"{each['ip_address']}/{length}" for each in described["fixed_ips"]]
    return Port(
        cidrs, network, described["id"], described["mac_address"], described["device_id"], PROJECT
    )
