from tests.functional.rigs import Rig


class NamespaceRig(Rig):
    """Guests on Neutron's networks in OVN. Port security is off, so that a guest can lie."""

    datapath = "namespace"

    def __init__(self, request):
        self.cloud = request.getfixturevalue("cloud")
        self.networks = {}
        super().__init__(request)

    def add_guest(self, number=10, network="a"):
        if network not in self.networks:
            self.networks[network] = self.cloud.add_network("10.0.0.0/24", "fd00::/64")
        return self.cloud.add_guest(self.networks[network], number, subnets=(0, 1), secure=False)

    def unplug(self, guest):
        self.host.unplug(guest)

    def plug(self, guest):
        self.host.plug(guest)

    def remove(self, guest):
        self.host.unplug(guest)
        self.cloud.remove_port(guest.port)

    def reassign(self, guest, previous):
        key = f'external_ids:"neutron:device_id"={guest.instance}'
        self.cloud.nbctl("--wait=sb", "set", "Logical_Switch_Port", guest.port.name, key)

    def settle(self):
        super().settle()
        self.agent.wait_for(
            lambda: len(self.cloud.published()) == len(self.networks),
            "every network to be published",
        )
        self.cloud.settle()


RIGS = {"namespace": NamespaceRig}
