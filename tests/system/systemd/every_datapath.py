"""Runs on a booted hypervisor that has our package: python3 every_datapath.py OVS_DATAPATH_TYPE

It puts a guest on each datapath, has the unit serve them, and prints a line for each answer that is
right. A guest is a network namespace. Where QEMU would hold a descriptor, this copies the frames.
"""

import errno
import fcntl
import json
import os
import random
import re
import select
import struct
import subprocess
import sys
import time
import uuid
from pathlib import Path

DATAPATHS = ["namespace", "bridge", "macvtap", "tap", "flow"]
ADDRESSES = ["169.254.169.254", "[fe80::a9fe:a9fe%25eth0]"]
CONFIG = Path("/etc/ovn-metadata/ovn-metadata-agent.conf")
TIMEOUT_S = 300
_TUNSETIFF, _TAP_WITH_VNET_HEADER = 0x400454CA, 0x5002


def sh(script):
    return subprocess.run(["sh", "-ec", script], stdout=subprocess.PIPE, check=True).stdout.decode()


def user_data(name):
    return random.Random(name).randbytes(100_000).hex()  # many segments, which the kernel offloads


def open_tap(name):
    descriptor = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(
        descriptor, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _TAP_WITH_VNET_HEADER)
    )
    return descriptor


def copy_frames(name, backend, *qemu_arguments):
    """Between the tap NAME-nic, and either a new tap or the descriptor that QEMU would get."""
    given = re.search(r"\bfd=(\d+)", " ".join(qemu_arguments))
    relay([int(given[1]) if given else open_tap(backend), open_tap(f"{name}-nic")])


def relay(ends):
    while True:
        for ready in select.select(ends, [], [])[0]:
            try:
                os.write(ends[1 - ends.index(ready)], os.read(ready, 70_000))
            except OSError as error:  # a link that is down loses frames
                if error.errno == errno.EBADFD:  # it is gone
                    return
                time.sleep(0.01)


def describe(name, mac, **nic):
    instance = {"id": str(uuid.uuid4()), "name": name, "user_data": user_data(name)}
    path = Path(f"/var/lib/ovn-metadata/instances/{name}.json")
    path.write_text(json.dumps({**instance, "nics": [{"mac": mac, **nic}]}))


def boot(name, mac, offloads):
    sh(f"""timeout {TIMEOUT_S} sh -c 'until [ -e /sys/class/net/{name}-nic ]; do sleep 0.2; done'
        ip netns add {name}
        ip link set {name}-nic netns {name}
        ip -n {name} link set {name}-nic name eth0 address {mac} up
        ip -n {name} address add 10.9.0.10/24 dev eth0
        ip -n {name} route add 169.254.169.254 dev eth0
        {"" if offloads else f"ip netns exec {name} ethtool -K eth0 tx off"}""")


def plug_guests(kind):
    macs = {name: f"52:54:00:09:00:0{n}" for n, name in enumerate(["ovn", *DATAPATHS[1:4]], 1)}
    sh(f"""ovn-nbctl ls-add every -- set Logical_Switch every other_config:subnet=10.9.0.0/24
        ovn-nbctl lsp-add every ovn-port -- lsp-set-addresses ovn-port '{macs["ovn"]} 10.9.0.10'
        ovs-vsctl add-br br0 -- set Bridge br0 datapath_type={kind}
        ip link add lower up type veth peer name lower-peer; ip link set lower-peer up
        ip link add linux-br up type bridge""")
    for name, bridge in [("ovn", "br-int"), ("bridge", "br0")]:
        describe(name, macs[name], port=f"{name}-port")
        sh(f"""ip link add {name}-tap up type veth peer name {name}-nic
            ovs-vsctl add-port {bridge} {name}-tap -- \
                set Interface {name}-tap external_ids:iface-id={name}-port""")
    describe("macvtap", macs["macvtap"], macvtap={"link": "lower"})
    describe("tap", macs["tap"], tap="tap-tap")
    copier = f"{sys.executable} {__file__} copy"
    sh(f"""systemd-run --quiet --unit=guest-tap {copier} tap tap-tap
        systemd-run --quiet --unit=guest-macvtap \
            ovn-metadata macvtap exec macvtap -- {copier} macvtap -""")
    for name, mac in macs.items():
        boot(name, mac, offloads=kind == "system")
    sh("ip link set tap-tap master linux-br up")


def serve(datapaths, base):
    CONFIG.write_text(
        f"{base}\n[metadata]\nbackend = local\ndatapaths = {','.join(datapaths)}\n"
        "[flow]\nbridges = br0\n[northbound]\nmanage = true\n"
    )
    sh("systemctl restart ovn-metadata-agent")
    sh(f"timeout {TIMEOUT_S} sh -c 'until ovn-metadata status >&2; do sleep 2; done'")


def ask(datapath):
    """Return whether its guest gets the right answer at each address."""
    name = "ovn" if datapath in ("namespace", "flow") else datapath
    sh(f"ip -n {name} neighbour flush dev eth0")
    right = 0
    for address in ADDRESSES:
        answer = sh(f"""ip netns exec {name} curl --silent --show-error --fail --globoff \
            --retry 20 --retry-delay 1 --retry-all-errors --connect-timeout 5 --max-time 60 \
            'http://{address}/openstack/latest/user_data'""")
        if answer == user_data(name):
            print(f"served: {datapath} {address}", flush=True)
            right += 1
    return right == len(ADDRESSES)


def expected():
    return [f"served: {datapath} {address}" for datapath in DATAPATHS for address in ADDRESSES]


def main(kind):
    base = CONFIG.read_text()
    plug_guests(kind)
    serve(DATAPATHS[:4], base)
    for datapath in DATAPATHS[:4]:
        ask(datapath)
    serve(DATAPATHS[1:], base)
    ask("flow")


if __name__ == "__main__":
    copy_frames(*sys.argv[2:]) if sys.argv[1] == "copy" else main(sys.argv[1])
