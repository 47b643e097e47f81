"""Started as kolla-ansible, openstack-helm and edpm-ansible start Neutron's agent."""

import socket
from pathlib import Path

import pytest

from ovn_metadata.sandbox.machine import wait
from tests import deployments
from tests.deployments import NEUTRON_UID, PROGRAM
from tests.functional.test_service import BIN, open_the_way_to_our_code


@pytest.fixture
def start(cloud, host, agent, need):
    """In a copy of /etc and an empty /var, with a /proc that hides other users' processes."""
    need("sudo")
    host.run(f"""cp -a /etc /run/etc; mount --bind /run/etc /etc
                 for each in /var/lib /var/log; do mount -t tmpfs -o mode=755 tmpfs $each; done
                 find /etc -depth -path '*ovn-metadata*' -delete -o -path '*neutron*' -delete
                 sed -i /^neutron:/d /etc/passwd /etc/group /etc/shadow /etc/gshadow
                 groupadd -g {NEUTRON_UID} neutron; useradd -u {NEUTRON_UID} -g neutron neutron
                 echo "127.0.0.1 $(uname -n)" >> /etc/hosts
                 ovn-metadata install --user neutron --root /run/installed
                 rm /run/installed/etc/ovn-metadata/ovn-metadata-agent.conf
                 cp -r /run/installed/etc/sudoers.d /run/installed/etc/ovn-metadata /etc
                 mkdir /run/bin; ln -s {BIN}/ovn-metadata-agent /run/bin/{PROGRAM}
                 mount -t proc -o hidepid=invisible,gid=4242 proc /proc""")
    open_the_way_to_our_code(host)
    deployments.offer_databases_over_tcp(cloud)

    def start(deployment):
        files = {name.replace("/usr/local", "/run"): f for name, f in deployment.files.items()}
        deployment._replace(files=files).lay_out(Path("/"))
        user = [f"--reuid={deployment.uid}", f"--regid={deployment.uid}", "--init-groups"]
        path = "PATH=/run/bin:/usr/sbin:/usr/bin:/sbin:/bin"
        agent.command = ["setpriv", *user, "env", "HOME=/", path, PROGRAM, *deployment.flags]
        agent.start()

    return start


@pytest.mark.parametrize(
    "deployment",
    [deployments.kolla(), deployments.helm("/run/tmp"), deployments.edpm()],
    ids=["kolla", "helm", "edpm"],
)
def test_it_serves_logs_and_passes_the_health_checks(cloud, host, agent, start, deployment):
    guest = cloud.add_guest(cloud.add_network())
    start(deployment)
    guest.wait_served()

    log = Path(deployment.log) if deployment.log else agent.log_path
    wait(lambda: f"instance={guest.instance}" in log.read_text(), "the access log")
    assert "WARNING" not in log.read_text()
    tool = [BIN / "ovn-metadata", *(deployment.tool_flags or deployment.flags), "status"]
    wait(lambda: host.attempt(tool).returncode == 0, "a fine status")

    assert str(agent.pid) in host.run(["pgrep", "-f", PROGRAM]).split()
    assert f"pid={agent.pid}," in host.run(f"ss -Hntp dport {deployments.SOUTHBOUND}")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.connect(deployment.socket)
        probe.sendall(b"GET / HTTP/1.1\r\nHost: x\r\nX-Forwarded-For: 169.254.169.254\r\n\r\n")
        assert probe.recv(100).startswith(b"HTTP/1.1 404")


def test_where_proc_hides_haproxy_a_restart_adopts_it_and_repairs_nothing(cloud, agent, start):
    guest, deployment = cloud.add_guest(cloud.add_network()), deployments.helm("/run/tmp")
    other_user = deployments.File("[DEFAULT]\nmetadata_proxy_user = daemon\n")
    deployment.files["/etc/neutron/neutron.conf.d/user.conf"] = other_user
    start(deployment)
    guest.wait_served()
    [haproxy] = agent.haproxies()
    assert haproxy.uids == {1}
    agent.restart()
    cloud.add_guest(guest.port.network, 11).wait_served()
    assert agent.haproxies() == [haproxy]
    assert "repaired" not in agent.log()


@pytest.mark.parametrize(
    "text",
    ["[DEFAULT]\nmetadata_proxy_group = disk", "[libvirt]\nuri = qemu+ext:///system?command=true"],
)
def test_a_file_of_the_agents_user_chooses_no_other_account_nor_a_program(agent, start, text):
    deployment = deployments.helm("/run/tmp")
    deployment.files["/etc/neutron/neutron.conf.d/user.conf"] = deployments.File(text, NEUTRON_UID)
    start(deployment)
    assert agent.process.wait(60) == 2
    assert "only root can change" in agent.log()
