import functools
import socket

from ovn_metadata.config.options import MACVTAP_MODES
from ovn_metadata.datapath.redirect import link_types, tc
from ovn_metadata.host.kernel import netlink
from ovn_metadata.sandbox.lan import Lan, MacvtapGuest
from ovn_metadata.sandbox.machine import wait
from ovn_metadata.sandbox.ports import Port
from ovn_metadata.system import control
from tests.functional.rigs import Rig


def start_agent(agent, settings=None):
    """Return once `macvtap up` would find the agent, and wait for it."""

    def answers():
        try:
            return control.ask(agent.state.agent_control, "status")
        except control.NotRunning:
            return False

    agent.start({"metadata.datapaths": "macvtap", **(settings or {})})
    agent.wait_for(answers, "the agent's control socket")


class MacvtapRig(Rig):
    """Guests on physical networks, whose links are made as libvirt does.

    No test may put a frame with a metadata address on any of those networks.
    """

    datapath = "macvtap"

    def __init__(self, request, mode="bridge"):
        request.getfixturevalue("need")("nft", "tc", "ethtool")
        super().__init__(request)
        self.mode = mode
        self.lans, self.lowers, self._shared_lowers = {}, {}, {}

    def new_guest(self, number=10, network="a"):
        """Return a guest that has an instance file, and no link yet."""
        if network not in self.lans:
            self.lans[network] = Lan(self.host)
        if network not in self._shared_lowers or self.mode == "passthru":
            self._shared_lowers[network] = self.lans[network].add_lower(hairpin=self.mode == "vepa")
        guest = MacvtapGuest(Port([f"10.0.0.{number}/24", f"fd00::{number}/64"]))
        self.lowers[guest] = self._shared_lowers[network]
        macvtap = {"link": self.lowers[guest], "mode": self.mode}
        self.agent.write_instance(guest.instance_file(macvtap=macvtap))
        return guest

    def add_guest(self, number=10, network="a"):
        guest = self.new_guest(number, network)
        self.plug(guest)
        return guest

    def plug_unaided(self, guest):
        self.plug(guest, is_aided=False)

    def plug(self, guest, is_aided=True, name=None):
        name = name or f"macvtap-{guest.name}"
        self.host.run(f"""
            ip link add link {self.lowers[guest]} name {name} type macvtap mode {self.mode}
            ip link set {name} up; ip link set {name} address {guest.mac}""")
        self.fence(name, is_aided)
        guest.attach(name)

    def fence(self, name, is_aided=True):
        """Wait for a link's tc filters. A real guest takes seconds to boot; ours do not."""
        index, link_type = socket.if_nametoindex(name), link_types.named(self.datapath)
        with netlink.Socket() as route:
            if is_aided and self.agent.is_running():
                self.agent.wait_for(
                    lambda: tc.ours(route, index).issuperset(link_type.drops), f"a fence on {name}"
                )
            elif self.datapath not in self.host.run("nft list tables").replace("-", " ").split():
                tc.ensure(route, index, link_type.drops)  # no agent has run yet

    def wait_quiet(self, guest):
        """Before its filters are taken away: the end of a connection would leak."""
        listing = "ss -Htn state connected exclude time-wait"
        wait(lambda: not guest.run(listing), "its connections to end")

    def unplug(self, guest):
        guest.detach()
        self.host.run(["ip", "link", "del", guest.tap])

    def remove(self, guest):
        self.unplug(guest)
        (self.agent.instance_dir / f"{guest.instance}.json").unlink()

    def close(self):
        leaks = [frame.hex() for lan in self.lans.values() for frame in lan.metadata_frames()]
        for each in (*self.lowers, *self.lans.values()):
            each.close()
        assert not leaks, f"metadata frames on the wire: {leaks[:5]}"


RIGS = {f"macvtap-{mode}": functools.partial(MacvtapRig, mode=mode) for mode in MACVTAP_MODES}
