from ovn_metadata.sandbox.ports import Port
from tests.functional.rigs import Rig


class BridgeRig(Rig):
    """Guests on plain bridges, with no OVN. Each network is a bridge; each guest has a file."""

    datapath = "bridge"

    def __init__(self, request):
        request.getfixturevalue("need")("ovs-vswitchd", "ethtool")
        host = request.getfixturevalue("host")
        if not hasattr(host, "ovsdb"):
            host.start_ovs()
        super().__init__(request)
        self.bridge_of = {}
        for name in ("br-a", "br-b"):
            host.add_bridge(name)
        self.agent.configure({"flow.bridges": "br-a,br-b"})

    def add_guest(self, number=10, network="a"):
        guest = self.host.add_guest(Port([f"10.0.0.{number}/24", f"fd00::{number}/64"]))
        self.agent.write_instance(guest.port.instance_file())
        self.bridge_of[guest] = f"br-{network}"
        self.plug(guest)
        return guest

    def unplug(self, guest):
        self.host.unplug(guest)

    def plug(self, guest):
        self.host.plug(guest, bridge=self.bridge_of[guest])

    def plug_unaided(self, guest):
        """At the ofport that the first guest was given, where its flows may still be."""
        self.plug(guest)
        self.host.vsctl("set", "Interface", guest.tap, "ofport_request=1")

    def remove(self, guest):
        self.host.unplug(guest)
        (self.agent.instance_dir / f"{guest.instance}.json").unlink()


RIGS = {"bridge": BridgeRig}
