"""The way by pip, with Ubuntu's sudo, and on the files that the last release placed."""

import json
import subprocess

from tests.system.systemd import debian
from tests.system.systemd.hypervisor import UNIT
from tests.system.systemd.manual_steps import CONFIG

RELEASE = "0e727a7"
DROP_IN = "/etc/systemd/system/ovsdb-server.service.d/metadata.conf"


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


def test_the_last_releases_files_keep_working_until_install_replaces_them(host, operator):
    archive = ["git", "-c", f"safe.directory={debian.TOP}", "-C", debian.TOP, "archive", RELEASE]
    host.file("/root/release.tar").write_bytes(subprocess.check_output(archive))
    ours = [path for path in install(host) if path != CONFIG]
    host.run(f"""rm {" ".join(ours)}; mkdir /root/release; cd /root/release; tar -xf ../release.tar
                 /opt/ovn-metadata/bin/python -m ovn_metadata.cmd.main install""")
    assert "requiretty" in host.file("/etc/sudoers.d/ovn-metadata").read_text()
    with operator.guest_asking():
        host.run(f"systemctl restart {UNIT}; systemctl reload {UNIT}")
        assert (operator.guest_name(), operator.checks()) == ("web1", (0, {}))
        actions = install(host)
        assert [path for path, action in actions.items() if action == "kept"] == [CONFIG]
        assert actions[f"/etc/systemd/system/{UNIT}.service"] == "replaced"
        host.run(f"systemctl restart {UNIT}")
        assert operator.guest_name() == "web1"


def test_a_drop_in_that_is_left_is_pointed_out_and_keeps_its_group(host, operator):
    host.file(DROP_IN).parent.mkdir()
    host.file(DROP_IN).write_text(
        "[Service]\nExecStartPost=/bin/chgrp ovn-metadata /run/openvswitch/db.sock\n"
    )
    assert DROP_IN in operator.checks()[1]["drop-in"]
    assert f"kept the user ovn-metadata: {DROP_IN} needs it" in host.run("ovn-metadata uninstall")
    host.run(f"getent group ovn-metadata; rm {DROP_IN}")


def test_the_instance_files_outlive_an_uninstall(host, operator):
    host.run("chmod 640 /var/lib/ovn-metadata/instances/web1.yaml; ovn-metadata uninstall")
    host.run(f"useradd --system newcomer; ovn-metadata install; systemctl enable --now {UNIT}")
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
