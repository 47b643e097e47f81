"""`ovn-metadata demo`. To it, this test's sandbox is the machine that it must leave as it was."""

import os
import signal
import sys
from pathlib import Path

import pytest

from ovn_metadata.config.datapaths import DATAPATHS
from ovn_metadata.sandbox.machine import wait
from tests.sandbox import processes

DEMO = ["ovn-metadata", "demo"]


@pytest.fixture(autouse=True)
def leaves_nothing(host, need):
    def found():
        files = {path for path in Path("/run").rglob("*") if path.suffix != ".log"}
        return list(host.links()), Path("/proc/self/mounts").read_text(), files

    need("ovn-northd", "ovn-controller", "haproxy", "curl")
    older, before = processes.living(), found()
    yield
    wait(lambda: set(processes.living()) <= set(older), "the demo's processes to end")
    assert found() == before


def patched(statement):
    """Return a command that runs the demo after a line of Python."""
    return [
        sys.executable,
        "-c",
        "import os, sys; from ovn_metadata.cmd import demo, main; "
        f"{statement}; sys.exit(main.main(['demo']))",
    ]


@pytest.mark.parametrize("datapath", DATAPATHS)
def test_it_shows_each_guest_getting_its_own_data(host, datapath):
    done = host.attempt([*DEMO, "--datapath", datapath])
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    for shown in [
        "ops@red.example",
        "ops@blue.example",
        "[nginx]",
        "[postgresql]",
        "X-Instance-ID",
        "device attach",
        "database: disk vol-0042",
        "checks passed",
    ]:
        assert shown in done.stdout
    assert "\033" not in done.stdout


def test_it_shows_a_boot_that_outlasts_a_stopped_backend(host):
    done = host.attempt([*DEMO, "--outage"])
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    for shown in ["has been failing since", "kept waiting at boot", "checks passed"]:
        assert shown in done.stdout


def test_a_wrong_answer_is_pointed_out_and_fails_it(host):
    done = host.attempt(
        patched(
            "from ovn_metadata.sandbox.demo import story; "
            "story.USER_DATA = '/latest/meta-data/local-ipv4'"
        )
    )
    assert done.returncode == 1
    assert done.stdout.count("WRONG") == 2 and "checks failed" in done.stdout


def test_its_shell_has_ovns_tools_and_the_guests(host):
    done = host.attempt(
        [*DEMO, "--shell"],
        stdin="""
        echo "switches: $(ovn-nbctl ls-list | wc -l), bridge: $(ovs-vsctl port-to-br tap-vm1)"
        echo "blue is $(guest blue curl -s 169.254.169.254/latest/meta-data/hostname)"
        ovn-metadata instance validate >/dev/null && echo "the files are valid"
        setsid sleep 600 &
        guest green true
    """,
    )
    assert done.returncode == 0, done.stderr
    for shown in [
        "Port_Binding red-eth0",
        "ovnmeta-",
        "neutron-metadata-proxy-networks",
        "switches: 2, bridge: br-int",
        "blue is blue",
        "the files are valid",
    ]:
        assert shown in done.stdout
    assert done.stderr == "usage: guest red|blue [COMMAND...]\n"


def killpg_repeatedly(group, number):
    """So that one comes while the demo is ending, as one from the sandbox's relays can."""
    for _ in range(20_000):
        os.killpg(group, number)


@pytest.mark.parametrize(
    "send, number, status",
    [
        (os.killpg, signal.SIGINT, 130),
        (killpg_repeatedly, signal.SIGINT, 130),
        (os.kill, signal.SIGTERM, 143),
        (os.kill, signal.SIGKILL, -9),
    ],
    ids=["ctrl-c", "ctrl-c-repeated", "terminated", "killed"],
)
def test_it_can_be_ended_half_way(host, send, number, status):
    demo = host.spawn("demo", ["env", "--default-signal=INT", *DEMO])
    demo.wait_for_log("ovn-metadata wait")
    send(demo.pid, number)
    assert demo.process.wait(30) == status
    assert "Traceback" not in demo.log()


def test_without_root_it_says_what_it_needs(host):
    # The interpreter may lie where only root can read, so root is given up after the imports.
    done = host.attempt(patched("main.build_parser(); os.setuid(65534)"))
    assert (done.returncode, done.stdout) == (2, "")
    assert "needs root" in done.stderr and len(done.stderr.splitlines()) == 1


def test_without_a_program_it_names_the_package(host):
    host.run('mount -n --bind /dev/null "$(command -v ovn-northd)"')
    done = host.attempt(DEMO)
    host.run("umount -n $(grep -o '[^ ]*/ovn-northd' /proc/mounts)")
    assert done.returncode == 2
    assert "ovn-northd" in done.stderr and "ovn-central" in done.stderr


def test_it_shows_a_guest_that_is_served_throughout_a_migration(host):
    done = host.attempt([*DEMO, "--migrate"])
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    for shown in ["times on hv1", "times on hv2", "checks passed"]:
        assert shown in done.stdout
