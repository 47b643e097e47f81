"""What a test needs to know of a datapath, so that one suite runs on all of them.

Each module here has `RIGS`, which maps a test id to a function from pytest's request to a `Rig`.
"""

import abc
import importlib
import json
import pkgutil
import time

from ovn_metadata.sandbox.ports import new_id


class Rig(abc.ABC):
    """A host that is ready for one datapath. Its agent answers from the stand-in Nova."""

    datapath: str

    def __init__(self, request):
        self.host, self.agent, self.nova = map(request.getfixturevalue, ["host", "agent", "nova"])
        self.agent.configure({"metadata.datapaths": self.datapath})

    @abc.abstractmethod
    def add_guest(self, number=10, network="a"):
        """Return a plugged guest of a new instance, at 10.0.0.`number`, that can use IPv6 too.

        Guests with the same `network` are neighbours. Those on different ones may share a number.
        """

    @abc.abstractmethod
    def unplug(self, guest):
        """Take a guest's NIC off the host, as when its instance is shut off."""

    @abc.abstractmethod
    def plug(self, guest):
        """Undo `unplug`."""

    @abc.abstractmethod
    def remove(self, guest):
        """Delete a plugged guest's instance, so that its address is free."""

    def hand_over(self, guest, boot_s):
        """Give a guest's port, MAC and addresses to a new instance. The agent may be stalled."""
        self.unplug(guest)
        previous, guest.port.instance = guest.instance, new_id()
        self.reassign(guest, previous)
        time.sleep(boot_s)
        self.plug_unaided(guest)

    def reassign(self, guest, previous):
        file = self.agent.instance_dir / f"{previous}.json"
        described = json.loads(file.read_text())
        file.unlink()
        self.agent.write_instance(described | {"id": guest.instance})

    def plug_unaided(self, guest):
        """Like `plug`, but wait for nothing that the agent does."""
        self.plug(guest)

    def settle(self):
        """Wait until nothing is left for the agent, or for the host's daemons, to do."""
        self.agent.wait_for(
            lambda: all(
                attachment["state"] == "served" for attachment in self.agent.status()["attachments"]
            ),
            "every attachment to be served",
        )

    def close(self):  # noqa: B027
        """End what the rig runs in this process, and make any last check."""

    def serve(self, *numbers, settings=None):
        """Start the agent, and return neighbours with these numbers once all are served."""
        self.agent.start(settings)
        guests = [self.add_guest(number) for number in numbers]
        for guest in guests:
            guest.wait_served()
        return guests


def discover():
    modules = [
        importlib.import_module(f"{__name__}.{module.name}")
        for module in pkgutil.iter_modules(__path__)
    ]
    return {name: make for module in modules for name, make in module.RIGS.items()}
