"""The service as `ovn-metadata install` sets it up: its user, real sudo, and its unit.

/etc and /var/lib are the sandbox's own copies, so the machine's users and sudoers stay untouched.
"""

import codecs
import configparser
import os
import pwd
import shlex
import socket
import stat
import sys
from pathlib import Path

import pytest

import ovn_metadata
from ovn_metadata.config import State
from ovn_metadata.sandbox.machine import TIMEOUT_S, wait
from tests.functional.reports import assert_broken, report, wait_fine
from tests.sandbox import processes

UNIT = "/etc/systemd/system/ovn-metadata-agent.service"
CONFIG = Path("/etc/ovn-metadata/ovn-metadata-agent.conf")
AS_AGENT = ["setpriv", "--reuid=ovn-metadata", "--regid=ovn-metadata", "--init-groups"]
BIN = Path(sys.executable).parent


def open_the_way_to_our_code(host):
    """The checkout and the interpreter may lie in a home directory that is closed to others."""
    code = [Path(ovn_metadata.__file__).parent, sys.prefix, sys.base_prefix, *sys.path]
    paths = [Path(each).resolve() for each in code if os.path.isdir(each)]
    for number, folder in enumerate(sorted({up for path in paths for up in (path, *path.parents)})):
        if not folder.stat().st_mode & stat.S_IXOTH:
            stand_in = Path(f"/run/opened{number}")
            stand_in.mkdir()
            for child in filter(Path.is_dir, folder.iterdir()):
                if folder in paths or any(path.is_relative_to(child) for path in paths):
                    (stand_in / child.name).mkdir()
                    host.run(["mount", "--rbind", child, stand_in / child.name])
            host.run(["mount", "--rbind", stand_in, folder])


@pytest.fixture
def unit(host, need):
    """Install for real, and return the unit's [Service] section."""
    need("sudo", "systemd-sysusers", "systemd-analyze")
    host.run("""cp -a /etc /run/etc; mount --bind /run/etc /etc
                mount -t tmpfs -o mode=755 tmpfs /var/lib; mount -t tmpfs tmpfs /var/log
                find /etc -depth -path '*ovn-metadata*' -delete
                echo "127.0.0.1 $(uname -n)" >> /etc/hosts""")
    open_the_way_to_our_code(host)
    host.run("umask 077; ovn-metadata install")
    parser = configparser.RawConfigParser()
    parser.read(UNIT)
    return parser["Service"]


def test_the_unit_and_the_sudoers_line_pass_their_checkers(host, unit):
    verified = host.attempt(["systemd-analyze", "verify", "--recursive-errors=no", UNIT])
    assert (verified.returncode, verified.stdout + verified.stderr) == (0, "")
    host.run(["visudo", "--check", "--strict", "--file=/etc/sudoers.d/ovn-metadata"])
    assert (unit["Type"], unit["KillMode"], unit["User"]) == ("notify", "process", "ovn-metadata")
    instances = Path("/var/lib/ovn-metadata/instances")
    assert (instances.group(), stat.S_IMODE(instances.stat().st_mode)) == (
        "ovn-metadata",
        0o2750,
    )
    assert (CONFIG.owner(), CONFIG.group()) == ("root", "ovn-metadata")


def test_sudo_admits_our_helper_alone(host, unit):
    def attempt(*words, stdin=""):
        rootwrap = [BIN / "ovn-metadata-rootwrap", "/etc/ovn-metadata/rootwrap.conf"]
        return host.attempt([*AS_AGENT, "sudo", "-n", *rootwrap, *words], stdin)

    ours = ["--privsep_context", "ovn_metadata.host.helper.CONTEXT"]
    sock = ["--privsep_sock_path", "/run/tmp/privsep.sock"]
    assert "password is required" in attempt("id").stderr
    for words in [["--privsep_context", "os.getuid"], ["--log-file", "/run/tmp/mine", *ours]]:
        assert "Executable not found" in attempt("privsep-helper", *words, *sock).stderr

    piped = "".join(f"{word}\0" for word in ["--privsep_context", "os.getuid", *sock])
    assert "Executable not found" in attempt("privsep-helper", "*", stdin=piped).stderr

    Path("/etc/private").write_text("not-for-the-agent\n")
    Path("/etc/private").chmod(0o640)
    said = attempt("privsep-helper", "--config-file", "/etc/private", *ours, *sock).stderr
    assert said == "ovn-metadata-helper: cannot read /etc/private: Permission denied\n"


def test_a_root_only_socket_is_handed_over_only_if_root_named_it(host, unit):
    def said_of_vswitch():
        return host.attempt("ovn-metadata check-config | grep ' vswitch '").stdout

    host.start_ovs()
    assert "answers, with schema" in said_of_vswitch()
    host.run(f"sed -i /^metadata_proxy_user/d {CONFIG}; chown ovn-metadata {CONFIG}")
    assert "Permission denied" in said_of_vswitch()


def test_it_serves_as_its_user_and_restarts_and_reloads_as_the_unit_says(unit, cloud, agent, nova):
    host = agent.host
    agent.config_path, agent.state = CONFIG, State(Path("/var/lib/ovn-metadata/ovn-metadata"))
    agent.command = [*AS_AGENT, "env", "NOTIFY_SOCKET=/run/notify", *shlex.split(unit["ExecStart"])]
    settings = {"state_path": "/var/lib/ovn-metadata", "metadata_proxy_user": "ovn-metadata-proxy"}
    agent.configure({**settings, "use_journal": True})
    assert host.attempt([*AS_AGENT, "test", "-w", "/run/openvswitch/db.sock"]).returncode
    assert report(agent, "check-config")[0] == 0

    CONFIG.write_bytes(codecs.BOM_UTF8 + CONFIG.read_bytes().replace(b"\n", b"\r\n"))
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind("/run/notify")
        os.chmod("/run/notify", 0o666)
        manager.settimeout(TIMEOUT_S)
        host.spawn("service", agent.command)
        assert manager.recv(100) == b"READY=1"
    service = host.daemons["service"]
    guest = cloud.add_guest(cloud.add_network())
    guest.wait_served()

    proxy = processes.read(wait_fine(agent)["agent"]["proxy"]["pid"])
    (haproxy,) = agent.haproxies()
    assert processes.read(service.pid).uids == {pwd.getpwnam("ovn-metadata").pw_uid}
    assert proxy.uids == haproxy.uids == {pwd.getpwnam("ovn-metadata-proxy").pw_uid}
    assert not processes.read(service.pid).capabilities | proxy.capabilities | haproxy.capabilities

    reload = shlex.split(unit["ExecReload"].replace("$MAINPID", str(service.pid)))
    CONFIG.write_text("[DEFAULT\n")
    assert host.attempt(reload).returncode
    service.wait_for_log("the last reload was refused")
    nova.secret = "a-new-one"
    agent.configure({"metadata_proxy_shared_secret": nova.secret})
    host.run(reload)
    guest.wait_served()

    assert service.stop() == 0  # KillMode=process: SIGTERM to the main process alone
    wait(lambda: agent.processes() == [haproxy], "all but haproxy to end")
    assert_broken(agent, guest.ip, "agent")
    service.start()
    assert guest.get().instance == guest.instance
    assert agent.haproxies() == [haproxy]

    service.stop()
    host.run([*AS_AGENT, *agent.tool_argv("cleanup")])
    assert (host.namespaces(), agent.haproxies()) == ([], [])
