"""Nova's own metadata API, unpatched, holding the instances of some of our instance files.

    python real_nova.py DIRECTORY PORT SECRET

It reads instances.json in DIRECTORY, puts its database and their config drives there, and serves.
If die-at-user-data is there, the next request for user data ends it.
The one stand-in is Neutron, which Nova asks for the names of security groups.
"""

import base64
import ipaddress
import json
import os
import socketserver
import sys
import threading
import uuid
from pathlib import Path
from urllib.parse import parse_qs
from wsgiref import simple_server

import nova.monkey_patch

nova.monkey_patch.patch(backend="threading")  # before the rest of Nova is imported

from nova import config, context, objects  # noqa: E402
from nova.db.api import api as api_db  # noqa: E402
from nova.db.api import models as api_models  # noqa: E402
from nova.db.main import api as main_db  # noqa: E402
from nova.db.main import models as main_models  # noqa: E402
from nova.network import model  # noqa: E402
from paste import deploy  # noqa: E402

objects.register_all()

from nova.api.metadata import base  # noqa: E402
from nova.objects import virt_device_metadata as devices  # noqa: E402
from nova.virt import configdrive  # noqa: E402

BUSES = {
    "pci": devices.PCIDeviceBus,
    "usb": devices.USBDeviceBus,
    "scsi": devices.SCSIDeviceBus,
    "ide": devices.IDEDeviceBus,
    "xen": devices.XenDeviceBus,
}


class Server(socketserver.ThreadingMixIn, simple_server.WSGIServer):
    daemon_threads = True


def neutron(environ, start_response):
    servers = parse_qs(environ["QUERY_STRING"]).get("device_id", [])
    start_response("200 OK", [("Content-Type", "application/json")])
    if "/ports" in environ["PATH_INFO"]:
        reply = {"ports": [{"device_id": each, "security_groups": ["1"]} for each in servers]}
    else:
        reply = {"security_groups": [{"id": "1", "name": "default"}]}
    return [json.dumps(reply).encode()]


def configure(directory, secret, neutron_port):
    (directory / "nova.conf").write_text(f"""
[DEFAULT]
transport_url = fake:/
state_path = {directory}
[api]
local_metadata_per_cell = true
metadata_cache_expiration = 0
dhcp_domain =
[database]
connection = sqlite:///{directory}/main.db
sqlite_synchronous = false
[api_database]
connection = sqlite:///{directory}/api.db
sqlite_synchronous = false
[neutron]
service_metadata_proxy = true
metadata_proxy_shared_secret = {secret}
auth_type = none
endpoint_override = http://127.0.0.1:{neutron_port}
""")
    config.parse_args(["nova"], default_config_files=[str(directory / "nova.conf")])
    for database in directory.glob("*.db*"):  # of an earlier run
        database.unlink()
    main_models.BASE.metadata.create_all(main_db.get_engine())
    api_models.BASE.metadata.create_all(api_db.get_engine())


def subnet(nic, cidr):
    address = ipaddress.ip_interface(cidr)

    def of_family(texts):
        return [text for text in texts if (":" in text) == (address.version == 6)]

    gateways = of_family([nic["gateway"]] if "gateway" in nic else [])
    return model.Subnet(
        cidr=str(address.network),
        ips=[model.FixedIP(address=str(address.ip))],
        gateway=model.IP(address=gateways[0], type="gateway") if gateways else None,
        dns=[model.IP(address=server, type="dns") for server in of_family(nic.get("dns", []))],
        routes=[
            model.Route(cidr=route["to"], gateway=model.IP(address=route["via"]))
            for route in nic.get("routes", [])
            if of_family([route["to"]])
        ],
    )


def interface(nic):
    network = model.Network(
        id=str(uuid.uuid4()),
        label="net",
        mtu=nic.get("mtu"),
        subnets=[subnet(nic, cidr) for cidr in nic["addresses"]],
    )
    return model.VIF(
        id=nic["port"],
        address=nic["mac"],
        type="ovs",
        network=network,
        devname=f"tap{nic['port'][:11]}",
    )


def device(kind, described, *keys):
    made = kind(**{key: described[key] for key in ("tags", *keys) if key in described})
    if described.get("bus") in BUSES:
        made.bus = BUSES[described["bus"]]()
        if "address" in described:
            made.bus.address = described["address"]
    return made


def create(admin, described):
    nics, disks = described.get("nics", []), described.get("disks", [])
    user_data = described.get("user_data")
    instance = objects.Instance(
        admin,
        uuid=described["id"],
        project_id=described["project"],
        user_id="user",
        display_name=described["name"],
        hostname=described["hostname"],
        launch_index=0,
        availability_zone=described["availability_zone"],
        reservation_id="r-00000001",
        image_ref=str(uuid.uuid4()),
        root_device_name="/dev/vda",
        vm_state="active",
        metadata=described.get("meta", {}),
        system_metadata={},
        user_data=user_data and base64.b64encode(user_data.encode("latin-1")).decode(),
        key_name=next(iter(described.get("public_keys", {})), None),
        key_data=next(iter(described.get("public_keys", {}).values()), None),
        keypairs=objects.KeyPairList(
            objects=[
                objects.KeyPair(name=name, public_key=key, type="ssh")
                for name, key in described.get("public_keys", {}).items()
            ]
        ),
        flavor=objects.Flavor(
            id=1,
            flavorid="1",
            name="m1.small",
            memory_mb=512,
            vcpus=1,
            root_gb=1,
            ephemeral_gb=0,
            swap=0,
            extra_specs={},
        ),
        info_cache=objects.InstanceInfoCache(network_info=model.NetworkInfo(map(interface, nics))),
        device_metadata=devices.InstanceDeviceMetadata(
            devices=[
                *(device(devices.NetworkInterfaceMetadata, nic, "mac", "vlan") for nic in nics),
                *(device(devices.DiskMetadata, disk, "serial", "path") for disk in disks),
            ]
        ),
    )
    instance.create()


def main(directory, port, secret):
    stand_in = Server(("127.0.0.1", 0), simple_server.WSGIRequestHandler)
    stand_in.set_app(neutron)
    threading.Thread(target=stand_in.serve_forever, daemon=True).start()
    configure(directory, secret, stand_in.server_port)
    for described in json.loads((directory / "instances.json").read_text()):
        create(context.get_admin_context(), described)
        metadata = base.get_metadata_by_instance_id(described["id"], None)
        with configdrive.ConfigDriveBuilder(instance_md=metadata) as builder:
            builder.make_drive(str(directory / f"{described['id']}.iso"))
    server = Server(("127.0.0.1", port), simple_server.WSGIRequestHandler)
    api = deploy.loadapp(f"config:{sys.prefix}/etc/nova/api-paste.ini", name="metadata")

    def mortal(environ, start_response):
        if (
            environ["PATH_INFO"].endswith("user_data")
            and (order := directory / "die-at-user-data").exists()
        ):
            order.unlink()
            os._exit(1)
        return api(environ, start_response)

    server.set_app(mortal)
    server.serve_forever()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
