"""Starting the agent: on Neutron's config, on a wrong one, and before its databases are up."""

import os
import sys

import pytest

from ovn_metadata.sandbox.machine import TIMEOUT_S, wait
from ovn_metadata.system import agent_lock, control
from tests.sandbox.nova import SECRET


def refusal(agent):
    """Return the one line with which the agent exits."""
    assert agent.process.wait(TIMEOUT_S) == 2
    [line] = agent.log().splitlines()
    return line


@pytest.mark.parametrize(
    "settings, cause",
    [
        ({"nova_metadata_port": "eighty"}, "nova_metadata_port"),
        ({"metadata.datapaths": "namespace,flow"}, "exclude each other"),
        ({"ovn.ovn_sb_connection": "192.0.2.1:6642"}, "ovn_sb_connection"),
        ({"metadata_proxy_user": "no-such-user"}, "no-such-user"),
        (
            {
                "ovn.ovn_sb_connection": "ssl:127.0.0.1:6642",
                "ovn.ovn_sb_private_key": "/run/no.key",
                "ovn.ovn_sb_certificate": "/run/no.key",
                "ovn.ovn_sb_ca_cert": "/run/no.key",
            },
            "/run/no.key",
        ),
        ({"nova_metadata_protocol": "https", "auth_ca_cert": "/run/no-ca.pem"}, "/run/no-ca.pem"),
        (
            {
                "nova_metadata_protocol": "https",
                "nova_client_cert": "/run/no.pem",
                "nova_client_priv_key": "/run/no.pem",
            },
            "/run/no.pem",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_option_gets_one_line_and_status_2(agent, settings, cause):
    agent.start(settings)
    assert cause in refusal(agent)
    assert not agent.processes()


def test_a_missing_config_file_gets_one_line_and_status_2(agent):
    agent.command = [*agent.command, "--config-file", "/run/missing.ini"]
    agent.start()
    assert "/run/missing.ini" in refusal(agent)


def test_a_missing_haproxy_gets_one_line_and_status_2(host, agent):
    for directory in {os.path.realpath(path) for path in os.get_exec_path()}:
        if os.path.exists(f"{directory}/haproxy"):
            host.run(["mount", "--bind", "/dev/null", f"{directory}/haproxy"])
    agent.start()
    assert "haproxy" in refusal(agent)


def test_a_second_agent_on_the_same_state_is_refused(cloud, host, agent):
    guest = cloud.add_guest(cloud.add_network())
    agent.start()
    guest.wait_served()
    second = host.attempt(agent.command)
    assert second.returncode and len(second.stderr.splitlines()) == 1, second.stderr
    assert guest.get().instance == guest.instance


def test_databases_that_are_not_up_yet_are_waited_for_and_the_log_says_so(cloud, host, agent):
    guest = cloud.add_guest(cloud.add_network())
    wanted = {host.ovsdb: host.settings["ovs.ovsdb_connection"], cloud.sb: cloud.sb.address}
    for database in wanted:
        database.stop()
    agent.start()
    for database, address in wanted.items():
        agent.wait_for_log(address)
        database.start()
    guest.wait_served()
    assert "Traceback" not in agent.log()


def test_it_starts_on_the_files_and_flags_of_neutrons_agent(cloud, host, agent, nova):
    conf_d = host.directory / "conf.d"
    conf_d.mkdir()
    (host.directory / "neutron.conf").write_text(f"""\
[DEFAULT]
core_plugin = ml2
transport_url = rabbit://openstack:password@controller:5672/
state_path = {agent.state_path}
nova_metadata_port = 1
[agent]
root_helper = sudo neutron-rootwrap /etc/neutron/rootwrap.conf
[database]
connection = mysql+pymysql://neutron:password@controller/neutron
[oslo_concurrency]
lock_path = $state_path/lock
[privsep]
helper_command = sudo neutron-rootwrap /etc/neutron/rootwrap.conf privsep-helper
""")
    agent.configure(
        {
            "state_path": None,
            "metadata_proxy_shared_secret": "overridden",
            "metadata_workers": 2,
            "auth_ca_cert": "",
            "ovs.ovsdb_timeout": 10,
            "ovn.ovn_metadata_enabled": True,
            "agent.check_child_processes_interval": 0,
        }
    )
    (conf_d / "secret.conf").write_text(f"[DEFAULT]\nmetadata_proxy_shared_secret={nova.secret}\n")
    log = host.directory / "neutron-ovn-metadata-agent.log"
    agent.command = [
        agent.command[0],
        f"--config-file={host.directory}/neutron.conf",
        "--config-file",
        agent.config_path,
        "--config-dir",
        conf_d,
        f"--log-file={log}",
    ]
    agent.start()
    cloud.add_guest(cloud.add_network()).wait_served()
    assert log.read_text()
    assert (agent.state_path / "metadata_proxy").is_socket()


def test_it_serves_from_an_installation_that_only_root_can_read(cloud, host, agent):
    home = host.directory / "home"
    home.mkdir(mode=0o700)
    host.run([sys.executable, "-m", "venv", "--without-pip", home / "venv"])
    libraries = [path for path in sys.path if os.path.isdir(path)]
    libraries.append(os.path.dirname(sys.modules["ovn_metadata"].__path__[0]))
    for number, library in enumerate(libraries):
        (home / str(number)).mkdir()
        host.run(["mount", "--bind", library, home / str(number)])
    [site] = home.glob("venv/lib/python*/site-packages")
    (site / "all.pth").write_text("".join(f"{home}/{n}\n" for n in range(len(libraries))))
    agent.command = ["env", f"--chdir={home}", home / "venv/bin/python", *agent.command]
    agent.start()
    guest = cloud.add_guest(cloud.add_network())
    guest.wait_served()
    assert str(home) in agent.proxies()[0].command


def test_the_agent_and_the_proxy_each_answer_on_a_socket_for_the_operator_alone(cloud, agent):
    guest = cloud.add_guest(cloud.add_network())
    agent.start()
    guest.wait_served()
    for path in (agent.state.agent_control, agent.state.proxy_control):
        assert guest.port.name in str(control.ask(path, "status"))
        assert not path.parent.stat().st_mode & 0o077


def test_one_agent_runs_on_a_host_whichever_state_path_it_has(host, agent):
    agent.start({"metadata.datapaths": "tap"})
    wait(agent.state.agent_control.exists, "the agent")
    second = host.attempt([*agent.command, "--state_path", "/run/another"])
    assert second.returncode == 1
    assert f"an agent, pid {agent.pid}, is running on this host" in second.stderr
    agent.kill()
    host.spawn("second", [*agent.command, "--state_path", "/run/another"]).wait_for_log("starts")


def test_no_other_user_can_take_the_hosts_lock_or_read_the_registered_settings(host, agent):
    agent.start({"metadata.datapaths": "tap"})
    wait(agent.state.agent_control.exists, "the agent")
    agent.stop()
    stranger = "setpriv --reuid=4321 --regid=4321 --clear-groups"
    link = agent_lock.host_link()
    for command in (f"rm {link}", f"touch {link}.x", f"cat {link}/lock", f"cat {link}.settings"):
        assert "Permission denied" in host.attempt(f"{stranger} {command}").stderr
    assert SECRET.encode() not in link.with_suffix(".settings").read_bytes()
    assert agent.tool("cleanup").returncode == 0
    assert not agent_lock.REGISTRY.exists()
