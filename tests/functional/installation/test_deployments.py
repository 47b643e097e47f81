"""Started as kolla-ansible, openstack-helm and edpm-ansible start Neutron's agent."""

from pathlib import Path

import pytest

from ovn_metadata.sandbox.machine import wait
from tests import deployments
from tests.deployments import NEUTRON_UID, PROGRAM, SUCCESSOR
from tests.functional.agent.test_service import BIN, open_the_way_to_our_code


@pytest.fixture
def start(cloud, host, agent, need):
    """In a copy of /etc and an empty /var, with a /proc that hides other users' processes."""
    need("sudo", "curl")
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
                 ln -s {BIN}/ovn-metadata-agent /run/bin/{SUCCESSOR}
                 mount -t proc -o hidepid=invisible,gid=4242 proc /proc""")
    open_the_way_to_our_code(host)
    deployments.offer_databases_over_tcp(cloud)

    def start(deployment):
        files = {name.replace("/usr/local", "/run"): f for name, f in deployment.files.items()}
        deployment._replace(files=files).lay_out(Path("/"))
        user = [f"--reuid={deployment.uid}", f"--regid={deployment.uid}", "--init-groups"]
        path = "PATH=/run/bin:/usr/sbin:/usr/bin:/sbin:/bin"
        command = [deployment.program, *deployment.flags]
        agent.command = ["setpriv", *user, "env", "HOME=/", path, *command]
        agent.start()

    return start


@pytest.mark.parametrize(
    "deployment",
    [deployments.kolla(), deployments.helm("/run/tmp"), deployments.edpm(SUCCESSOR)],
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

    assert str(agent.pid) in host.run(deployments.running(deployment.program)).split()
    assert f"pid={agent.pid}," in host.run(f"ss -Hntp dport {deployments.SOUTHBOUND}")
    assert host.run(deployments.probe(deployment)) == "404"
    registered = cloud.sb.row("Chassis_Private")["external_ids"]
    assert ("neutron:ovn-neutron-agent-id" in registered) == (deployment.program == SUCCESSOR)
    assert ("neutron:ovn-metadata-id" in registered) == (deployment.program == PROGRAM)


def test_where_proc_hides_haproxy_a_restart_adopts_it_and_repairs_nothing(cloud, agent, start):
    guest, deployment = cloud.add_guest(cloud.add_network()), deployments.helm("/run/tmp")
    other_user = deployments.File("[DEFAULT]\nmetadata_proxy_user=daemon\nmetadata_proxy_group=bin")
    deployment.files["/etc/neutron/neutron.conf.d/user.conf"] = other_user
    start(deployment)
    guest.wait_served()
    assert agent.host.run(deployments.probe(deployment)) == "404"
    assert agent.host.attempt(deployments.probe(deployment._replace(uid=65534))).stdout == "000"
    [haproxy] = agent.haproxies()
    assert haproxy.uids == {1}
    agent.restart()
    cloud.add_guest(guest.port.network, 11).wait_served()
    assert agent.haproxies() == [haproxy]
    assert "repaired" not in agent.log()


def test_a_file_of_the_agents_user_chooses_no_other_account(agent, start):
    text = "[DEFAULT]\nmetadata_proxy_group = disk"
    deployment = deployments.helm("/run/tmp")
    deployment.files["/etc/neutron/neutron.conf.d/user.conf"] = deployments.File(text, NEUTRON_UID)
    start(deployment)
    assert agent.process.wait(60) == 2
    assert "only root can change" in agent.log()


def test_it_replaces_no_ovn_agent_that_does_more_than_metadata(agent, start):
    deployment = deployments.edpm(SUCCESSOR)
    more = deployments.File("[agent]\nextensions = metadata,qos_hwol\n")
    deployment.files["/etc/neutron.conf.d/20-more.conf"] = more
    start(deployment)
    assert agent.process.wait(60) == 2
    assert "names qos_hwol" in agent.log() and "beside" in agent.log()
