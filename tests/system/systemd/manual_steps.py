"""Follows the manual on a booted hypervisor, to the letter."""

import contextlib
import json
import re

from tests import manual
from tests.sandbox import nova
from tests.system.systemd.hypervisor import UNIT

CONFIG = "/etc/ovn-metadata/ovn-metadata-agent.conf"
URL = "http://169.254.169.254/openstack/latest/meta_data.json"
ASK = f"ip netns exec web1 curl --silent --show-error --fail --max-time 60 {URL}"

# What is OVN's own business: this host is a chassis of the databases on it.
JOIN_OVN = """ovs-vsctl set Open_vSwitch . external_ids:ovn-remote=unix:/run/ovn/ovnsb_db.sock \
        external_ids:ovn-encap-type=geneve external_ids:ovn-encap-ip=127.0.0.1 \
        external_ids:ovn-bridge-datapath-type=netdev
    ovs-vsctl --timeout=60 wait-until Bridge br-int datapath_type=netdev"""
EDITOR = f"""#!/bin/sh
sed -i -e 's/^#nova_metadata_host .*/nova_metadata_host = 127.0.0.1/' \
    -e 's/^#metadata_proxy_shared_secret .*/metadata_proxy_shared_secret = {nova.SECRET}/' "$1"
"""


class Section:
    """The text below one heading of a page."""

    def __init__(self, page, heading):
        text = (manual.ROOT / "docs" / page).read_text()
        self._text = text.split(f"\n## {heading}\n")[1].split("\n## ")[0]

    def read_text(self):
        return self._text

    def as_root(self, block):
        return re.findall(r"^# (.*)", manual.blocks(self, "console")[block], re.MULTILINE)


TUTORIAL = Section("ovn-without-neutron.md", "From nothing to a served guest")


class Operator:
    def __init__(self, host):
        self.host = host
        host.run(JOIN_OVN)
        host.file("/usr/local/bin/editor").write_text(EDITOR)
        host.file("/usr/local/bin/editor").chmod(0o755)
        host.file("/etc/apt/apt.conf.d/yes").write_text(
            'APT::Get::Assume-Yes "true"; APT::Install-Recommends "false";\n'
        )
        with host.inside():
            self.nova = nova.Nova()

    def follow(self, heading, block, directory="/"):
        commands = "\n".join(Section("install.md", heading).as_root(block))
        offline = "export PIP_NO_INDEX=1 PIP_FIND_LINKS=/out/wheels"
        return self.host.run(f"cd {directory}; {offline}\n{commands}", timeout_s=240)

    def use_tutorials_config(self):
        with self.host.file(CONFIG).open("a") as config:
            config.write("\n" + manual.blocks(TUTORIAL, "ini")[0])
        self.host.run(f"ovn-metadata check-config; systemctl restart {UNIT}")

    def follow_tutorial(self):
        """Return what the guest was told."""
        self.use_tutorials_config()
        (path,) = {text for text in manual.quoted(TUTORIAL) if text.endswith("web1.yaml")}
        self.host.run(f"cat >{path}", manual.blocks(TUTORIAL, "yaml")[0])
        *earlier, asking = manual.blocks(TUTORIAL, "sh")
        self.host.run("".join(earlier))
        return json.loads(self.host.run(asking))

    def start_guest_again(self):
        self.host.run("ovs-vsctl del-port web1-tap\n" + "".join(manual.blocks(TUTORIAL, "sh")[1:]))

    def guest_name(self):
        return json.loads(self.host.run(ASK))["name"]

    def checks(self, *flags):
        """Return check-config's exit status, and the details of what is not plainly fine."""
        done = self.host.attempt(["ovn-metadata", *flags, "check-config", "--format=json"])
        found = json.loads(done.stdout)["checks"]
        return done.returncode, {
            each["name"]: each["detail"] for each in found if each["state"] != "ok"
        }

    def traces(self):
        """Return all that is named after us, or that the agent makes."""
        return self.host.run("""
            find / /run /tmp -xdev \\( -path /var/log -o -path /root \\) -prune \
                -o -name '*ovn?metadata*' -prune -print
            find /etc /var/lib /var/log -nouser -o -nogroup
            { getent passwd; getent group; ip netns; ovs-vsctl show; ovn-sbctl list Chassis
              ovn-sbctl list Chassis_Private; } | grep -E 'ovn.?meta|metadata-proxy' || true
            ps -eo args | grep -v '^sh -ec' | grep -E 'ovn.metadat[a]' || true""").splitlines()

    @contextlib.contextmanager
    def guest_asking(self):
        """Every request that the guest makes meanwhile must be answered."""
        replies = self.host.file("/run/replies")
        self.host.run("rm -f /run/enough /run/replies")
        loop = self.host.spawn(
            "guest",
            f"until [ -e /run/enough ]; do {ASK} 2>&1 || :; echo; sleep 0.05; done >/run/replies",
            lambda: replies.exists() and replies.read_text(),
        )
        try:
            yield
        finally:
            self.host.run("touch /run/enough")
            loop.process.wait(90)
        lines = replies.read_text().splitlines()
        assert len(lines) > 2
        assert [line for line in lines if '"web1"' not in line] == []
