"""`ovn-metadata macvtap` against the real kernel, with no agent running."""

import json
import os
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from ovn_metadata.config.options import MACVTAP_MODES
from ovn_metadata.errors import Error
from ovn_metadata.macvtap import nics
from ovn_metadata.macvtap.plan import UNFINISHED_GROUP
from ovn_metadata.sandbox.machine import wait

MAC, MAC2 = "52:54:00:00:00:01", "52:54:00:00:00:02"

# Stands in for QEMU: says what it was given, and which link each descriptor leads to.
REPORT = """
import fcntl, json, os, re, sys
def target(fd):
    if os.fstat(fd).st_rdev == os.stat("/dev/null").st_rdev:
        return "null"
    return fcntl.ioctl(fd, 0x800454D2, bytes(40))[:16].rstrip(b"\\0").decode()
fds = ":".join(re.findall(r"fds?=([0-9:]+)", " ".join(sys.argv[1:]))).split(":")
print(json.dumps({"arguments": sys.argv[1:], "targets": [target(int(fd)) for fd in fds]}))
"""


class Bench:
    def __init__(self, agent):
        self.agent, self.host = agent, agent.host
        self.host.run("""ip link add eth0 up type veth peer name far0; ip link set far0 up
                         ip link add eth1 up type veth peer name far1; ip link set far1 up""")

    def define(self, name, *nics):
        """Each NIC is a MAC and the settings of its macvtap."""
        instance = str(uuid.uuid5(uuid.NAMESPACE_DNS, name))
        self.agent.write_instance(
            {
                "id": instance,
                "name": name,
                "nics": [
                    {"mac": mac, "macvtap": {"link": "eth0", **own}}
                    for mac, own in nics or [(MAC, {})]
                ],
            }
        )
        return instance

    def tool(self, *arguments):
        return self.agent.tool("macvtap", *arguments)

    def nics(self, *arguments):
        done = self.tool(*arguments, "--format", "json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)["nics"]

    def refusal(self, *arguments, status=1):
        """Return the one line of a command that fails and changes nothing."""
        before = self.state()
        done = self.tool(*arguments)
        assert (done.returncode, done.stderr.count("\n")) == (status, 1), done.stderr
        assert self.state() == before
        return done.stderr

    def state(self):
        return {
            name: (link["ifindex"], link.get("address")) for name, link in self.host.links().items()
        }

    def macvtaps(self):
        return {
            name: link
            for name, link in self.host.links().items()
            if link.get("linkinfo", {}).get("info_kind") == "macvtap"
        }

    def start(self, name, script="exec sleep 600"):
        """Return `macvtap exec`, and the pid of its guest once that runs."""
        argv = self.agent.tool_argv(
            "macvtap",
            "exec",
            name,
            "--",
            "sh",
            "-c",
            f"""
            trap 'exit 42' USR1; echo $$; {script}""",
        )
        process = subprocess.Popen(argv, stdout=subprocess.PIPE)
        with process.stdout:
            return process, int(process.stdout.readline())


@pytest.fixture
def bench(agent):
    return Bench(agent)


@pytest.mark.parametrize("mode", MACVTAP_MODES)
def test_up_makes_the_nic_and_down_restores_the_host(bench, mode):
    bench.define("web1", (MAC, {"mode": mode}))
    before = bench.state()
    [nic] = bench.nics("up", "web1")
    link = bench.macvtaps()[nic["name"]]
    assert (nic["name"], nic["state"], nic["instance_name"]) == ("vtap0", "idle", "web1")
    assert (link["address"], link["link"], link["linkinfo"]["info_data"]["mode"]) == (
        MAC,
        "eth0",
        mode,
    )
    assert "UP" in link["flags"]
    assert link["addr_info"] == []  # or the host would claim the guest's link-local address
    assert [removed["name"] for removed in bench.nics("down", "web1")] == ["vtap0"]
    assert bench.state() == before


def test_defaults_come_from_the_config_and_names_skip_those_taken(bench):
    bench.host.run("ip link add vtap0 type veth peer name vtap2")
    bench.agent.write_instance(
        {
            "id": str(uuid.uuid4()),
            "name": "web1",
            "nics": [
                {"mac": MAC, "macvtap": {}, "mtu": 1400},
                {"mac": "52:54:00:00:00:09", "port": "p"},
                {"mac": MAC2, "macvtap": {"link": "eth0", "mode": "private"}},
            ],
        }
    )
    assert "default_link" in bench.refusal("up", "web1", status=2)
    bench.agent.configure({"macvtap.default_link": "eth1", "macvtap.default_mode": "vepa"})
    assert [(nic["name"], nic["link"], nic["mode"]) for nic in bench.nics("up", "web1")] == [
        ("vtap1", "eth1", "vepa"),
        ("vtap3", "eth0", "private"),
    ]
    assert bench.macvtaps()["vtap1"]["mtu"] == 1400


@pytest.mark.parametrize(
    ("scene", "second", "status", "words"),
    [
        ("", {"link": "eth9"}, 1, "eth9 does not exist"),
        ("", {"mode": "hairpin"}, 2, "hairpin"),
        ("", {"mode": "passthru"}, 2, "passthru link takes one device"),
        ("", {"link": "lo"}, 1, "no Ethernet link"),
        (
            f"ip link add link eth1 name theirs address {MAC2} type macvtap",
            {},
            1,
            "in use by theirs",
        ),
        (
            "ip link add link eth1 name theirs type macvtap mode passthru",
            {"link": "eth1"},
            1,
            "theirs has it in passthru mode",
        ),
        (
            "ip link add link eth1 name theirs type macvlan",
            {"link": "eth1", "mode": "passthru"},
            1,
            "theirs is on it",
        ),
        (
            "ip link add br0 type bridge; ip link set eth1 master br0",
            {"link": "eth1"},
            1,
            "port of br0",
        ),
        (
            f"""ip netns add box
            ip link add link eth1 name theirs address {MAC2} netns box type macvlan
            ip -n box link set theirs up""",
            {"link": "eth1"},
            1,
            "MAC is in use",
        ),
    ],
    ids=[
        "no-lower",
        "mode",
        "own-passthru",
        "loopback",
        "mac",
        "passthru-there",
        "passthru-wanted",
        "bridge-port",
        "mac-in-container",
    ],
)
def test_a_second_nic_that_cannot_be_made_leaves_no_first(bench, scene, second, status, words):
    bench.host.run(scene)
    bench.define("web1", (MAC, {}), (MAC2, second))
    assert words in bench.refusal("up", "web1", status=status)


@pytest.mark.parametrize("mode", ["bridge", "passthru"])
def test_up_replaces_what_an_earlier_run_left(bench, mode):
    bench.define("web1", (MAC, {"mode": mode}), (MAC2, {"link": "eth1"}))
    before = bench.state()
    old, _ = bench.nics("up", "web1")
    bench.define("web1", (MAC, {"mode": mode}))
    [new] = bench.nics("up", "web1")
    assert new["ifindex"] != old["ifindex"]
    assert [link["address"] for link in bench.macvtaps().values()] == [MAC]
    bench.nics("down", "web1")
    assert bench.state() == before


def test_a_mac_that_moved_to_another_instance_takes_the_stale_link_with_it(bench):
    old = bench.define("old")
    bench.nics("up", "old")
    (bench.agent.instance_dir / f"{old}.json").unlink()
    new = bench.define("new", (MAC, {"link": "eth1"}))
    bench.nics("up", "new")
    assert [nic["instance"] for nic in bench.nics("list")] == [new]


def test_down_works_by_id_when_the_file_is_gone(bench):
    instance = bench.define("web1")
    assert bench.nics("down", "web1") == []
    bench.nics("up", "web1")
    (bench.agent.instance_dir / f"{instance}.json").unlink()
    assert "no instance" in bench.refusal("down", "web1", status=2)
    assert len(bench.nics("down", instance.upper())) == 1


def test_prune_takes_the_stale_and_spares_the_held_and_the_foreign(bench):
    bench.define("running")
    bench.define("crashed", (MAC2, {}))
    _, pid = bench.start("running")
    bench.nics("up", "crashed")
    bench.host.run(f"""ip link add link eth0 name vtap7 type macvtap
                       ip link add link eth0 name vtap8 group {UNFINISHED_GROUP} type macvtap""")
    assert [(nic["name"], nic["state"], nic["pids"]) for nic in bench.nics("list")] == [
        ("vtap0", "in-use", [pid]),
        ("vtap1", "idle", []),
        ("vtap8", "idle", []),
    ]
    assert bench.tool("prune", "--dry-run").stdout.startswith(f"would remove vtap1 ({MAC2})")
    assert [nic["name"] for nic in bench.nics("prune")] == ["vtap1", "vtap8"]
    assert set(bench.macvtaps()) == {"vtap0", "vtap7"}


def test_a_running_guest_keeps_its_nic_unless_forced(bench):
    bench.define("web1")
    first, pid = bench.start("web1")
    for arguments in (["up", "web1"], ["down", "web1"], ["exec", "web1", "--", "true"]):
        assert f"running guest, process {pid}" in bench.refusal(*arguments)
    bench.nics("down", "web1", "--force")
    # The new link gets the device number that the old guest still has open, and the same name.
    [nic] = bench.nics("up", "web1")
    assert nic["state"] == "idle"
    first.terminate()
    first.wait()
    assert set(bench.macvtaps()) == {nic["name"]}


def test_concurrent_commands_get_distinct_names(bench):
    for number in range(4):
        bench.define(f"web{number}", (f"52:54:00:00:01:0{number}", {}))
    commands = [bench.agent.tool_argv("macvtap", "up", f"web{n}") for n in (0, 1, 2, 3, 3)]
    running = [subprocess.Popen(argv, stdout=subprocess.DEVNULL) for argv in commands]
    assert [process.wait() for process in running] == [0] * 5
    assert set(bench.macvtaps()) == {"vtap0", "vtap1", "vtap2", "vtap3"}


def test_exec_hands_over_each_queue_of_the_right_link(bench):
    bench.define("web1", (MAC, {"queues": 3, "vhost": False}), (MAC2, {"link": "eth1"}))
    # As when another namespace has a link with the same index.
    for index in range(1, 20):
        Path(f"/dev/tap{index}").symlink_to("/dev/null")
    Path("/dev/vhost-net").unlink(missing_ok=True)
    command = ["exec", "web1", "--vhost", "--", sys.executable, "-c", REPORT, "-m", "--", "a b"]
    done = bench.tool(*command)
    assert f"NIC {MAC2} goes without vhost-net" in done.stderr
    seen = json.loads(done.stdout)
    assert seen["arguments"][:3] == ["-m", "--", "a b"]
    assert seen["targets"] == ["vtap0", "vtap0", "vtap0", "vtap1"]
    Path("/dev/vhost-net").symlink_to("/dev/null")
    assert json.loads(bench.tool(*command).stdout)["targets"][3:] == ["vtap1", "null"]
    assert bench.macvtaps() == {}
    assert not list(Path("/dev").glob(".*"))


@pytest.mark.parametrize(("script", "status"), [("exit 0", 0), ("exit 7", 7), ("kill -9 $$", 137)])
def test_exec_passes_on_the_status_and_removes_the_nics(bench, script, status):
    bench.define("web1")
    assert bench.tool("exec", "web1", "--", "sh", "-c", script).returncode == status
    assert bench.macvtaps() == {}
    assert bench.agent.processes() == []


@pytest.mark.parametrize(
    ("number", "script", "status"),
    [(signal.SIGTERM, "exec sleep 600", 143), (signal.SIGUSR1, "sleep 600 & wait", 42)],
)
def test_exec_passes_on_signals(bench, number, script, status):
    bench.define("web1")
    process, _ = bench.start("web1", script)
    process.send_signal(number)
    assert process.wait(30) == status
    assert bench.macvtaps() == {}


@pytest.mark.parametrize("how", ["exec is killed", "the guest detaches"])
def test_nics_last_as_long_as_a_guest_that_outlives_exec(bench, how):
    bench.define("web1")
    if how == "exec is killed":
        process, _ = bench.start("web1")
        process.kill()
    else:
        process, _ = bench.start("web1", "setsid sleep 600 & exit 0")
    process.wait(30)
    [nic] = bench.nics("list")
    os.kill(*nic["pids"], signal.SIGKILL)
    wait(lambda: not bench.macvtaps(), "the NIC to go")


def test_exec_refuses_a_command_that_cannot_run(bench):
    bench.define("web1")
    assert "no such program" in bench.refusal("exec", "web1", "--", "qemu-system-z80", status=2)
    assert "no command" in bench.refusal("exec", "web1", "--", status=2)
    broken = bench.host.directory / "broken"
    broken.write_text("#!/no/such/interpreter\n")
    broken.chmod(0o755)
    assert "cannot run" in bench.refusal("exec", "web1", "--", broken, status=2)


def test_exec_finds_the_device_where_sys_shows_another_namespace(bench):
    bench.define("web1")
    argv = bench.agent.tool_argv("macvtap", "exec", "web1", "--", sys.executable, "-c", REPORT)
    script = 'ip link add eth0 type veth peer name far0; exec "$@"'
    done = bench.host.attempt(["unshare", "--net", "sh", "-ec", script, "sh", *argv])
    assert json.loads(done.stdout)["targets"] == ["vtap0"]
    assert "eth0 is down" in done.stderr


def test_an_ordinary_user_is_told_what_it_takes(bench, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    with pytest.raises(Error, match="needs root"), nics.lock():
        pass
