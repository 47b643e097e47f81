"""The .deb, from its installation to its purge, beside Debian's own OVN and Open vSwitch."""

import re

from tests.system.systemd import debian
from tests.system.systemd.hypervisor import UNIT
from tests.system.systemd.manual_steps import CONFIG

DATABASES = "ovsdb-server ovn-ovsdb-server-sb ovn-ovsdb-server-nb"
# Of 10. Before systemd 255, the filters would break sudo, and so are left out.
EXPOSURE = 7.9 if debian.SUITE == "bookworm" else 5.1


def test_it_starts_with_no_edit_but_novas_address_and_secret(host, operator):
    assert operator.traces() == []
    operator.follow("From a package", 1, "/out")
    host.wait_for("ovn-metadata status")
    assert operator.nova.requests
    assert operator.checks() == (0, {})
    assert host.run("stat -c %U:%G /run/openvswitch/db.sock /run/ovn/ovnsb_db.sock | uniq") == (
        "root:root"
    )
    assert host.run(f"ps -o user:20= -p {host.show('MainPID')}") == "ovn-metadata"
    assert set(re.findall(r"^\w+", host.run("ovn-metadata install"), re.MULTILINE)) == {
        "unchanged",
        "kept",  # the config
        "Next",
    }


def test_it_has_manual_pages_and_completion(host):
    shipped = host.run("dpkg --listfiles ovn-metadata-agent")
    for name in ["man8/ovn-metadata.8.gz", "man8/ovn-metadata-agent.8.gz", "completions/ovn-meta"]:
        assert name in shipped


def test_the_tutorial_serves_its_guest(host, operator):
    assert operator.follow_tutorial()["name"] == "web1"
    assert host.journal("--priority=warning", f"--identifier={UNIT}") == ""


def test_the_unit_is_hardened(host):
    report = host.run(f"systemd-analyze security {UNIT}")
    assert float(re.search(r"exposure level for \S+ ([\d.]+)", report)[1]) <= EXPOSURE


def test_no_request_fails_over_a_restart_a_reload_and_an_upgrade(host, operator):
    with operator.guest_asking():
        host.run(f"systemctl restart {UNIT}")
        assert operator.guest_name() == "web1"
        host.run(f"systemctl reload {UNIT}")
        before, config = host.show("MainPID"), host.file(CONFIG).read_text()
        host.run("apt install --reinstall /out/*.deb")
        assert host.show("MainPID") not in (before, "0")
        assert (operator.guest_name(), host.file(CONFIG).read_text()) == ("web1", config)


def test_the_status_line_counts_the_guests(host):
    host.wait_for(f"systemctl status {UNIT} | grep -F 'Status: \"1 guest on 1 network'")


def test_a_reload_fails_on_a_refused_config_and_the_journal_has_it_as_a_warning(host, operator):
    config = host.file(CONFIG).read_text()
    host.file(CONFIG).write_text(f"{config}[metadata\n")
    assert host.attempt(f"systemctl reload {UNIT}").returncode
    assert "the last reload was refused" in host.journal("--priority=warning")
    assert (host.show("ActiveState"), operator.guest_name()) == ("active", "web1")
    host.file(CONFIG).write_text(config)
    host.run(f"systemctl reload {UNIT}")


def test_the_watchdog_replaces_an_agent_that_stands_still(host, operator):
    assert host.show("WatchdogUSec") == "30s"
    host.run(f"""mkdir /run/systemd/system/{UNIT}.service.d; cd /run/systemd/system/{UNIT}.service.d
                 printf '[Service]\\nWatchdogSec=10\\n' >sooner.conf
                 systemctl daemon-reload; systemctl restart {UNIT}""")
    host.wait_for("ovn-metadata status")
    host.run(f"rm -r /run/systemd/system/{UNIT}.service.d; kill -STOP {host.show('MainPID')}")
    host.wait_for(f"systemctl show -P NRestarts {UNIT} | grep -qx 1")
    assert "Watchdog timeout" in host.journal()
    assert operator.guest_name() == "web1"
    host.run(f"systemctl daemon-reload; systemctl restart {UNIT}")


def test_it_connects_again_when_the_databases_restart(host, operator):
    before = host.show("MainPID")
    host.run(f"systemctl restart {DATABASES}")
    host.run("ovs-vsctl --retry --timeout=60 show; systemctl start ovn-central ovn-host")
    host.wait_for("ovn-metadata status")
    assert (operator.guest_name(), host.show("MainPID")) == ("web1", before)


def test_check_config_fails_where_the_agent_would_not_start(host, operator):
    config = host.file(CONFIG).read_text()
    host.file(CONFIG).write_text(re.sub(r"(?m)^state_path.*", "", config))
    status, found = operator.checks()
    assert (status, found["agent's rights"]) == (1, "ovn-metadata cannot write in /var/lib")
    host.file(CONFIG).write_text(config)

    host.run("mv /etc/sudoers.d/ovn-metadata /root/")
    status, found = operator.checks()
    assert (status, "password is required" in found["start"]) == (1, True)
    host.run("mv /root/ovn-metadata /etc/sudoers.d/")


def test_it_serves_after_a_reboot_and_with_hidepid(host, operator):
    host.halt()
    host.boot()
    assert host.show("ActiveState") == "active"
    host.run("mount -o remount,hidepid=invisible,gid=4 /proc")
    operator.start_guest_again()
    haproxy = host.run("pgrep -u ovn-metadata-proxy -x haproxy")
    host.run(f"systemctl restart {UNIT}")
    host.wait_for("ovn-metadata status")
    assert operator.guest_name() == "web1"
    assert host.run("pgrep -u ovn-metadata-proxy -x haproxy") == haproxy


def test_a_purge_leaves_only_the_operators_files(host, operator):
    operator.follow("Removal", 0)
    assert operator.traces() == ["/var/lib/ovn-metadata"]
    assert host.run("find /var/lib/ovn-metadata -mindepth 1 -printf '%P %u:%g\n'").splitlines() == [
        "instances root:root",
        "instances/web1.yaml root:root",
    ]
    host.run(f"systemctl restart {DATABASES}; systemctl is-active {DATABASES}")


def test_no_request_fails_over_an_upgrade_from_the_last_release(host, operator):
    host.run("apt install /out/last/*.deb")
    operator.use_tutorials_config()
    host.run("ovn-metadata wait web1-eth0; ip -n web1 neighbour flush dev eth0")
    with operator.guest_asking():
        before, config = host.show("MainPID"), host.file(CONFIG).read_text()
        host.run("apt install -o DPkg::Options::=--force-confold /out/*.deb")
        assert host.show("MainPID") not in (before, "0")
        assert (operator.guest_name(), host.file(CONFIG).read_text()) == ("web1", config)
    assert operator.checks() == (0, {})
