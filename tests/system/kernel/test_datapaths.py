"""Debian's kernel and Open vSwitch's kernel module, under QEMU's software emulation."""

import re

import pytest

from tests.system.kernel import image
from tests.system.systemd import every_datapath

LIMIT_S = 1800


@pytest.mark.timeout(LIMIT_S + 60)
def test_the_unit_serves_a_guest_on_each_datapath(host, need):
    need("qemu-system-x86_64")
    if not image.DISK.exists():
        pytest.skip("there is no disk; run 'tox -e kernel', or python -m tests.system.kernel.image")
    log = host.directory / "console.log"
    host.run(
        f"""TMPDIR={image.DISK.parent} exec qemu-system-x86_64 -accel tcg -smp 2 -m 2048 \
            -nodefaults -display none -serial file:{log} -no-reboot -device virtio-rng-pci \
            -drive file={image.DISK},format=raw,if=virtio,snapshot=on \
            -kernel {image.KERNEL} -initrd {image.INITRD} -append 'root=/dev/vda rw console=ttyS0 \
            init=/usr/lib/systemd/systemd quiet panic=-1 no_timer_check systemd.getty_auto=no'""",
        timeout_s=LIMIT_S,
    )
    print(console := log.read_text(errors="replace"))
    assert re.findall(r"served: .*", console) == every_datapath.expected()
    assert "system@ovs-system" in console and "netdev@" not in console
