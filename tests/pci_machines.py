"""Machines with PCI bridges, as libvirt's XML and as the QEMU devices that libvirt makes of it."""

from typing import NamedTuple

from tests.unit.store.samples import ID

QEMU_MODELS = {"pcie-to-pci-bridge": "pcie-pci-bridge", "pcie-expander-bus": "pxb-pcie"}
EXPANDER_BUS = 128


class Machine(NamedTuple):
    type: str
    controllers: list  # from index 1: a model, and its parent's index, slot and function
    disks: list  # a controller's index and a slot
    buses: list  # of the disks, as the guest has them

    def xml(self, arch="x86_64"):
        def at(bus, slot, function=0):
            return f"<address type='pci' bus='{bus}' slot='{slot}' function='{function}'/>"

        target = f"<target busNr='{EXPANDER_BUS}'/>"
        devices = [
            f"<controller type='pci' index='{index}' model='{model}'>"
            f"{target * ('expander' in model)}{at(*place)}</controller>"
            for index, (model, *place) in enumerate(self.controllers, 1)
        ]
        devices += [f"<disk><target bus='virtio'/>{at(*place)}</disk>" for place in self.disks]
        return (
            f"<domain type='qemu'><name>web1</name><uuid>{ID}</uuid><os><type arch='{arch}'/></os>"
            f"<devices>{''.join(devices)}</devices></domain>"
        )

    def qemu_devices(self):
        """Each disk is the drive dN, and has the serial dN, of which the XML says nothing."""

        def at(bus, slot, function=0):
            name = "pcie.0" if (bus, self.type) == (0, "q35") else f"pci.{bus}"
            return f"bus={name},addr={slot:#x}.{function}"

        for index, (model, *place) in enumerate(self.controllers, 1):
            more = {
                "pci-bridge": f",chassis_nr={index}",
                "pcie-root-port": f",chassis={index},multifunction=on",
                "pcie-expander-bus": f",bus_nr={EXPANDER_BUS}",
            }.get(model, "")
            yield f"{QEMU_MODELS.get(model, model)},id=pci.{index},{at(*place)}{more}"
        for number, place in enumerate(self.disks):
            yield f"virtio-blk-pci,drive=d{number},serial=d{number},{at(*place)}"


PORT = "pcie-root-port"
Q35 = Machine(
    "q35",
    [
        (PORT, 0, 2, 0),
        (PORT, 0, 2, 1),
        (PORT, 0, 2, 2),
        ("pcie-to-pci-bridge", 1, 0, 0),
        ("pcie-expander-bus", 0, 4, 0),
        (PORT, 5, 0, 0),
    ],
    [(0, 6), (2, 0), (3, 0), (4, 1), (6, 0)],
    [0, 3, 4, 2, EXPANDER_BUS + 1],
)
PC = Machine(
    "pc",
    [("pci-bridge", 0, 9, 0), ("pci-bridge", 0, 8, 0), ("pci-bridge", 2, 1, 0)],
    [(0, 6), (1, 2), (2, 2), (3, 2)],
    [0, 3, 1, 2],
)
