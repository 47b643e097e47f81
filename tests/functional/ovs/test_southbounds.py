"""The southbound as deployments have it. ovn-northd and ovn-controller keep their UNIX socket."""

import json
import signal
from pathlib import Path

import pytest

from ovn_metadata.sandbox.database import Database
from ovn_metadata.sandbox.machine import wait
from ovn_metadata.sandbox.tls import Authority
from tests.functional.checks import first_answer, hand_over, serve, warnings
from tests.functional.traffic import SteadyRequests
from tests.functional.wiretap import Wiretap
from tests.sandbox.cloud import Cloud

SCHEMA = Path("/usr/share/ovn/ovn-sb.ovsschema")
QUICK_RETRIES = {"ovn.ovsdb_retry_max_interval": 1}


def assert_reads_and_writes(cloud):
    guest = cloud.add_guest(cloud.add_network())
    guest.wait_served()
    wait(lambda: guest.port.network.id in cloud.published(), "the network to be published")
    wait(
        lambda: "neutron:ovn-metadata-id" in cloud.sb.row("Chassis_Private")["external_ids"],
        "the registration",
    )


@pytest.mark.parametrize(
    "listener, address",
    [("ptcp:6642:[::1]", "tcp:[::1]:6642"), ("ptcp:6642:127.0.0.1", "tcp:localhost:6642")],
)
def test_over_tcp_past_members_that_are_down(cloud, agent, listener, address):
    cloud.sb.appctl("ovsdb-server/add-remote", listener)
    agent.start({"ovn.ovn_sb_connection": f"tcp:127.0.0.1:1,{address},unix:/run/none.sock"})
    assert_reads_and_writes(cloud)


def listen_with_tls_and_rbac(cloud, authority):
    server = authority.issue("127.0.0.1")
    cloud.sbctl("set-connection", "role=ovn-controller", "pssl:6642:127.0.0.1")
    cloud.sb.command = [
        *cloud.sb.command,
        "--remote=db:OVN_Southbound,SB_Global,connections",
        f"--private-key={server.key}",
        f"--certificate={server.certificate}",
        f"--ca-cert={authority.certificate}",
    ]
    cloud.sb.restart()


def tls_settings(authority, identity):
    return {
        "ovn.ovn_sb_connection": "ssl:127.0.0.1:6642",
        "ovn.ovn_sb_private_key": identity.key,
        "ovn.ovn_sb_certificate": identity.certificate,
        "ovn.ovn_sb_ca_cert": authority.certificate,
        **QUICK_RETRIES,
    }


def test_over_ssl_with_rbac_and_through_a_renewal_of_the_certificate(cloud, host, agent):
    authority = Authority(host)
    listen_with_tls_and_rbac(cloud, authority)
    identity = authority.issue(host.chassis)
    agent.start(tls_settings(authority, identity))
    assert_reads_and_writes(cloud)
    assert not warnings(agent, "cannot write")

    identity.key.unlink()
    cloud.sb.restart()
    agent.wait_for_log("No such file")
    authority.issue(host.chassis)
    assert_reads_and_writes(cloud)
    assert "Traceback" not in agent.log()


def test_a_certificate_that_rbac_does_not_let_write_still_serves(cloud, host, agent, guest):
    authority = Authority(host)
    listen_with_tls_and_rbac(cloud, authority)
    serve(agent, guest, settings=tls_settings(authority, authority.issue("another-chassis")))
    agent.wait_for_log("cannot write our Chassis_Private row")
    host.unplug(guest)
    wait(lambda: not host.namespaces(), "the teardown")
    assert len(warnings(agent, "Chassis_Private")) == 1
    assert "RBAC" in agent.log()


def test_a_server_of_another_authority_is_not_believed(cloud, host, agent, guest):
    authority = Authority(host)
    listen_with_tls_and_rbac(cloud, authority)
    agent.start(tls_settings(Authority(host, "other"), authority.issue(host.chassis)))
    agent.wait_for_log("check the certificates")
    assert agent.log().count("check the certificates") == 1
    assert not host.namespaces()


def form_cluster(cloud):
    """Turn the southbound into three raft members. Return them; `cloud.sb` is the first."""
    host, first = cloud.host, cloud.sb
    members = [
        first,
        *(
            Database(host, f"southbound{n}", first.database, Path(f"/run/sb{n}.sock"))
            for n in (2, 3)
        ),
    ]
    first.stop()
    standalone = first.file.rename(host.directory / "standalone.db")
    host.run(["ovsdb-tool", "create-cluster", first.file, standalone, "unix:/run/raft1.sock"])
    first.start()
    for number, member in enumerate(members[1:], 2):
        host.run(
            [
                "ovsdb-tool",
                "join-cluster",
                member.file,
                first.database,
                f"unix:/run/raft{number}.sock",
                "unix:/run/raft1.sock",
            ]
        )
        member.start()
        wait(
            lambda m=member: "Status: cluster member" in m.appctl("cluster/status", m.database),
            "a member to join",
        )
    return members


def test_a_raft_cluster_whose_leader_is_killed(cloud, host, agent, guest):
    members = form_cluster(cloud)
    addresses = ",".join(member.address for member in members)
    host.vsctl("set", "Open_vSwitch", ".", f'external_ids:ovn-remote="{addresses}"')
    cloud.northd.command = [
        word.replace(cloud.sb.address, addresses) for word in cloud.northd.command
    ]
    cloud.northd.restart()
    [leader] = wait(
        lambda: [m for m in members if "Role: leader" in m.appctl("cluster/status", m.database)],
        "a leader",
    )
    cloud.sb, other = (member for member in members if member is not leader)

    # Only the leader's name leads anywhere at first, so that the agent is surely its client.
    links = {Path(f"/run/member{n}.sock"): m.path for n, m in enumerate([leader, cloud.sb, other])}
    first, *rest = links
    first.symlink_to(links[first])
    serve(agent, guest, settings={"ovn.ovn_sb_connection": ",".join(f"unix:{p}" for p in links)})
    for link in rest:
        link.symlink_to(links[link])
    with SteadyRequests(guest):
        leader.kill()
        assert_reads_and_writes(cloud)
    assert "Traceback" not in agent.log()


def test_a_silent_member_is_left_but_only_once_another_answers(cloud, agent, guest):
    def is_reported():
        return "database_silent" in [each["kind"] for each in agent.status()["conditions"]]

    with Wiretap(cloud.sb.path) as first, Wiretap(cloud.sb.path) as second:
        second.allow(0)  # it accepts, and says nothing
        addresses = f"{first.address},{second.address}"
        serve(agent, guest, settings={"ovn.ovn_sb_connection": addresses})
        first.allow(0)
        wait(is_reported, "the silence to be reported")
        assert not warnings(agent, "the connection was lost")
        assert guest.get().instance == guest.instance
        second.allow(None)
        assert_reads_and_writes(cloud)
        assert len(warnings(agent, f"is silent; changing to {second.address}")) == 1
        wait(lambda: not is_reported(), "the report to be withdrawn")


def test_a_relay_is_not_believed_while_it_is_cut_off_from_its_source(cloud, host, agent, guest):
    with Wiretap(cloud.sb.path) as uplink:
        host.spawn(
            "relay",
            [
                "ovsdb-server",
                "--remote=punix:/run/relay.sock",
                f"--unixctl={host.directory}/relay.ctl",
                f"relay:OVN_Southbound:{uplink.address}",
            ],
        )
        neighbour = cloud.add_guest(guest.port.network, 11)
        serve(agent, guest, neighbour, settings={"ovn.ovn_sb_connection": "unix:/run/relay.sock"})
        with SteadyRequests(neighbour):
            uplink.cut()  # for half a minute, the relay goes on as if nothing were wrong
            successor = hand_over(cloud, guest)
            assert wait(lambda: successor.probe().status, "a reply") == 503
            uplink.restore()
            assert first_answer(successor) == successor.instance
            assert_reads_and_writes(cloud)


def edited_schema(host, edit):
    schema = json.loads(SCHEMA.read_text())
    del schema["cksum"]
    edit(schema["tables"])
    path = host.directory / f"{edit.__name__}.ovsschema"
    path.write_text(json.dumps(schema))
    return path


def as_before_live_migration(tables):
    """OVN 22.03."""
    for column in ("additional_chassis", "additional_encap", "requested_additional_chassis"):
        del tables["Port_Binding"]["columns"][column]


def as_before_private_rows(tables):
    """OVN 20.06."""
    as_before_live_migration(tables)
    del tables["Chassis_Private"]


def as_in_a_later_release(tables):
    optional = {"min": 0, "max": 1}
    tables["Datapath_Binding"]["columns"] |= {
        "nb_uuid": {"type": {"key": "uuid", **optional}},
        "type": {"type": {"key": "string", **optional}},
    }
    tables["Port_Binding"]["columns"]["mirror_port"] = {"type": {"key": "string", **optional}}
    tables["Novelty"] = {"columns": {"name": {"type": "string"}}, "isRoot": True}


def convert(cloud, schema):
    cloud.host.run(["ovsdb-client", "convert", cloud.sb.address, schema])


def test_a_newer_schema(host, agent, need):
    need("ovn-northd")
    cloud = Cloud(host, edited_schema(host, as_in_a_later_release))
    agent.start()
    assert_reads_and_writes(cloud)


def test_an_older_schema_and_its_upgrade_in_place(cloud, host, agent, guest):
    # This release's daemons need their own schema, so they lay the flows first, and then stall.
    migrating = cloud.add_guest(guest.port.network, 11)
    serve(agent, guest, migrating)
    agent.stop()
    agent.state.last_bindings.unlink()
    for daemon in (cloud.northd, host.controller):
        daemon.send_signal(signal.SIGSTOP)
    cloud.sbctl(
        "clear", "Chassis", host.chassis, "external_ids", "--", "lsp-unbind", migrating.port.name
    )
    convert(cloud, edited_schema(host, as_before_private_rows))
    serve(agent, guest)
    wait(cloud.published, "the network to be published")
    wait(
        lambda: "neutron:ovn-metadata-id" in cloud.sb.row("Chassis")["external_ids"],
        "the registration, in the one row that there is",
    )

    with SteadyRequests(guest):
        convert(cloud, SCHEMA)
        cloud.sbctl(
            "set",
            "Port_Binding",
            migrating.port.name,
            f"additional_chassis={cloud.sb.row('Chassis')['_uuid']}",
        )
        migrating.wait_served()
    assert "Traceback" not in agent.log()
