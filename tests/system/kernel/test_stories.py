"""Debian's kernel, with Open vSwitch's module, AppArmor and every qdisc, in QEMU."""

import re

import pytest

from tests.system.kernel import image
from tests.system.systemd import every_datapath

LIMIT_S = 2400
# The machine's clock counts its instructions, so its timeouts hold however slow the emulation is.
# With norandmaps, QEMU need not translate each program anew whenever it is started.
QEMU = """exec qemu-system-x86_64 -accel tcg -icount shift=0 -m 2048 -nodefaults -display none \
    -serial file:{log} -no-reboot -device virtio-rng-pci -kernel {image.KERNEL} \
    -initrd {image.INITRD} -drive file={image.DISK},format=raw,if=virtio,snapshot=on \
    -append 'root=/dev/vda rw console=ttyS0 quiet panic=-1 no_timer_check mitigations=off \
    norandmaps init_on_alloc=0 systemd.journald.forward_to_console=1 \
    init=/usr/lib/systemd/systemd systemd.getty_auto=no {wanted}'"""

pytestmark = pytest.mark.timeout(LIMIT_S + 60)


@pytest.fixture
def play(host, need):
    need("qemu-system-x86_64")
    if not image.DISK.exists():
        pytest.skip("there is no disk; run 'tox -e kernel', or python -m tests.system.kernel.image")

    def play(story, *units):
        log = image.DISK.with_name(f"{story}.log")
        wanted = " ".join(f"systemd.wants={unit}" for unit in [f"story@{story}.service", *units])
        command = QEMU.format(log=log, image=image, wanted=wanted)
        host.run(f"export TMPDIR={image.DISK.parent}; {command}", timeout_s=LIMIT_S)
        print(console := log.read_text(errors="replace"))
        assert "the story has ended well" in console
        return console

    return play


def test_the_unit_serves_a_guest_on_each_datapath(play):
    console = play("datapaths", *image.OVN_UNITS)
    assert re.findall(r"(?<!not )served: .*", console) == every_datapath.expected()
    assert "system@ovs-system" in console and "netdev@" not in console


def test_confined_domains_are_served_and_keep_their_bandwidth_limits(play):
    assert len(re.findall(r"kB/s from", play("libvirt"))) == 24


@pytest.mark.parametrize("datapath", ["namespace", "flow", "bridge"])
def test_no_reply_names_a_previous_owner_on_the_kernels_datapath(play, datapath):
    assert "1 passed" in play(f"faults-{datapath}")
