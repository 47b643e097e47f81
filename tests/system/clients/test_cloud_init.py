"""Whole first boots by two generations of real cloud-init, with Debian's order of modules."""

import json
import shutil
import sys

import pytest
import yaml

from tests.system.clients.prepare import PACKAGES, unpacked
from tests.unit.store.samples import KEY

# The others would install packages, or look for disks.
MODULES = ("users", "ssh", "disable", "runcmd", "scripts", "phone")
PROFILE = f"report_boot: true\npublic_keys: {KEY}\n"


@pytest.fixture(params=PACKAGES)
def boot(request, guest):
    """Run the stages that follow the first lease, and return cloud-init's errors and warnings."""
    package = unpacked(request.param)
    shutil.copytree(package / "etc/cloud", guest.root / "etc/cloud")
    shipped = yaml.safe_load((package / "etc/cloud/cloud.cfg").read_text())

    def run(source="OpenStack"):
        settings = {
            **{
                stage: [name for name in names if str(name).startswith(MODULES)]
                for stage, names in shipped.items()
                if stage.endswith("_modules")
            },
            "datasource_list": [source],
            "datasource": {
                "Ec2": {"strict_id": False, "metadata_urls": ["http://169.254.169.254"]}
            },
            "disable_network_activation": True,
            "ssh_genkeytypes": ["ed25519", "ecdsa"],
            "system_info": {"network": {"renderers": ["networkd"]}},
        }
        guest.write("etc/cloud/cloud.cfg.d/99-test.cfg", json.dumps(settings))
        done = guest.in_root(
            *["env", "container=sandbox", "product_name=OpenStack Nova"],
            *[f"PYTHONPATH={package}/usr/lib/python3/dist-packages", "sh", "-c"],
            'for stage in init "modules -m config" "modules -m final"; do "$@" $stage; done',
            *["sh", sys.executable, package / "usr/bin/cloud-init"],
        )
        print(done.stdout[-3000:], done.stderr[-3000:])
        log = (guest.root / "var/log/cloud-init.log").read_text().splitlines()
        return [line for line in log if "[WARNING]" in line or "[ERROR]" in line]

    return run


def authorized(guest):
    return (guest.root / "home/debian/.ssh/authorized_keys").read_text().strip()


def has_reported(guest):
    """Return whether the operator is given the host key that the guest made."""
    key = (guest.root / "etc/ssh/ssh_host_ed25519_key.pub").read_text().split()[1]
    return key in guest.agent.tool("instance", "known-hosts").stdout


def test_a_boot_is_clean_and_reports_last_beside_the_operators_own_phone_home(guest, boot):
    guest.serve(
        PROFILE + 'vendor_data: "#!/bin/sh\\ntouch /tmp/vendor"',
        user_data="#cloud-config\n"
        "phone_home: {url: 'http://169.254.169.254/openstack/latest/password',\n"
        "  post: [hostname], tries: 1}\n"
        "runcmd: ['cp /var/lib/cloud/instance/scripts/zzz-* /tmp/still-to-report']",
        nics={
            "mac": guest.mac,
            "addresses": guest.port.cidrs,
            "gateway": "10.0.0.1",
            "dns": "10.0.0.53",
            "search": "example.org",
            "routes": {"to": "10.9.0.0/16", "via": "10.0.0.9", "metric": 7},
        },
    )
    assert [line for line in boot() if "can not phone home that data" not in line] == []  # no RSA
    assert authorized(guest) == KEY and has_reported(guest)
    assert guest.agent.tool("instance", "wait", guest.name).stdout == "10.0.0.10\n"
    assert guest.get("/openstack/latest/password").body.startswith(b"hostname=")
    assert (guest.root / "tmp/vendor").exists() and (guest.root / "tmp/still-to-report").exists()
    assert not list((guest.root / "var/lib/cloud/scripts/per-boot").iterdir())


def test_the_report_comes_over_ipv6_once_the_ipv4_address_is_blocked(guest, boot):
    guest.serve(PROFILE, user_data="#cloud-config\ndisable_ec2_metadata: true")
    guest.run("ip route del 169.254.169.254; ip route add 169.254.0.0/16 dev eth0")
    guest.wait_served(v6=True)
    assert boot() == []
    assert not guest.get().status and has_reported(guest)


def test_what_validate_warns_of_is_what_cloud_init_does(guest, boot):
    guest.serve(
        f'public_keys: {KEY}\nvendor_data: "#cloud-config\\nruncmd: [touch /tmp/vendor]"',
        user_data="#cloud-config\nruncmd: [touch /tmp/user]\nusers: [name: deploy]",
    )
    boot()
    assert (guest.root / "tmp/user").exists() and not (guest.root / "tmp/vendor").exists()
    assert not any(path.read_text() for path in guest.root.glob("home/*/.ssh/authorized_keys"))
    done = guest.agent.tool("instance", "validate")
    assert "drops the 'runcmd'" in done.stdout + done.stderr
    assert "leaves out the default user" in done.stdout + done.stderr


def test_the_ec2_source_gets_keys_and_user_data_and_nobody_waits_for_its_report(guest, boot):
    guest.serve(PROFILE, user_data="#!/bin/sh\ntouch /tmp/user")
    (warning,) = boot("Ec2")
    assert "'network' key not valid" in warning  # as with Nova, whose EC2 tree has none either
    assert authorized(guest) == KEY and (guest.root / "tmp/user").exists()
    done = guest.agent.tool("instance", "wait", guest.name, "--timeout", "20")
    assert "it runs cloud-init's Ec2 source, which sends no boot report" in done.stderr
