"""The way by pip, with Ubuntu's sudo, and its upgrade from the last release."""

import json

from tests.system.systemd import debian
from tests.system.systemd.hypervisor import UNIT
from tests.system.systemd.manual_steps import CONFIG

PIP = "/opt/ovn-metadata/bin/pip install --quiet --no-index --find-links"


def install(host):
    placed = json.loads(host.run("ovn-metadata install --format=json"))["files"]
    return {each["path"]: each["action"] for each in placed}


def test_it_serves_the_tutorials_guest_through_sudo_rs(host, operator):
    host.run(f"apt install {debian.FETCHED}; cp -a /out/clone /root/")
    host.run("ln -s /usr/bin/sudo-rs /usr/local/bin/sudo; chmod -x /usr/bin/sudo")
    operator.follow("With pip", 0, "/root/clone")
    checked = host.attempt("visudo-rs --check --file=/etc/sudoers.d/ovn-metadata")
    assert (checked.returncode, checked.stderr) == (0, "")
    assert operator.follow_tutorial()["name"] == "web1"
    assert host.journal("--priority=warning", f"--identifier={UNIT}") == ""
    host.run("rm -f /usr/local/bin/sudo; chmod +x /usr/bin/sudo")


def test_no_request_fails_over_an_upgrade_from_the_last_release(host, operator):
    ours = [path for path in install(host) if path != CONFIG]
    host.run(f"""systemctl stop {UNIT}; ovn-metadata cleanup; rm {" ".join(ours)}
        {PIP} /out/last/wheels /out/last/wheels/ovn_metadata_agent-*; ovn-metadata install
        chgrp -R ovn-metadata-proxy /var/lib/ovn-metadata/instances
        chmod 640 /var/lib/ovn-metadata/instances/web1.yaml; systemctl start {UNIT}""")
    host.run("ovn-metadata wait web1-eth0; ip -n web1 neighbour flush dev eth0")
    with operator.guest_asking():
        host.run(f"{PIP} /out/wheels /root/clone")
        actions = install(host)
        assert [path for path, action in actions.items() if action == "kept"] == [CONFIG]
        assert actions[f"/etc/systemd/system/{UNIT}.service"] == "replaced"
        host.run(f"systemctl restart {UNIT}")
        assert (operator.guest_name(), operator.checks()) == ("web1", (0, {}))
    host.run("rm -r /etc/ovn-metadata/replaced")


def test_the_instance_files_outlive_an_uninstall(host, operator):
    host.run("chmod 640 /var/lib/ovn-metadata/instances/web1.yaml; ovn-metadata uninstall")
    host.run(f"useradd --system other; ovn-metadata install; systemctl enable --now {UNIT}")
    host.wait_for("ovn-metadata status")
    host.run("ovn-metadata wait web1-eth0; ip -n web1 neighbour flush dev eth0")
    assert operator.guest_name() == "web1"


def test_uninstall_leaves_only_what_the_operator_wrote(host, operator):
    operator.follow("Removal", 1)
    assert sorted(operator.traces()) == ["/etc/ovn-metadata", "/var/lib/ovn-metadata"]
    assert host.run("find /etc/ovn-metadata /var/lib/ovn-metadata -type f").splitlines() == [
        CONFIG,
        "/var/lib/ovn-metadata/instances/web1.yaml",
    ]
