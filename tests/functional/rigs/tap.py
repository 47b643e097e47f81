from ovn_metadata.sandbox.lan import Lan, TapGuest
from ovn_metadata.sandbox.ports import Port
from tests.functional.rigs.macvtap import MacvtapRig


class TapRig(MacvtapRig):
    """Guests on Linux bridges, whose taps are made as libvirt does."""

    datapath = "tap"

    def new_guest(self, number=10, network="a"):
        if network not in self.lans:
            self.lans[network] = Lan(self.host)
            self._shared_lowers[network] = self.lans[network].add_bridge()
        guest = TapGuest(Port([f"10.0.0.{number}/24", f"fd00::{number}/64"]))
        self.lowers[guest] = self._shared_lowers[network]
        self.agent.write_instance(guest.instance_file())
        return guest

    def plug(self, guest, is_aided=True):
        with guest.booting(self.host, self.lowers[guest]):
            self.fence(guest.tap, is_aided)

    def unplug(self, guest):
        guest.detach()


RIGS = {"tap": TapRig}
