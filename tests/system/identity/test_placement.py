"""Which host gets a token for which instance, by the word of a real southbound."""

import json

import jwt

from ovn_metadata.sandbox.issuer import identity
from ovn_metadata.sandbox.machine import wait
from ovn_metadata.sandbox.ports import Port
from tests.sandbox.agent import Agent
from tests.system.identity.conftest import add_pinned_guest, verified


def claim_of(port, /, **fields):
    ids = {"instance": port.instance, "project": port.project}
    return {**ids, "port": port.name, "audience": "vault", **fields}


def test_identity_follows_a_live_migration(cloud, host, agent, issuer):
    target = cloud.add_chassis()
    target_agent, guest = Agent(target), cloud.add_guest(cloud.add_network())
    port = guest.port
    cloud.update_port(port, options={"requested-chassis": host.name})  # as Neutron does
    agent.start(issuer.admit(host))
    target_agent.start(issuer.admit(target))
    certificates = [issuer.authority.issue(each.chassis) for each in (host, target)]

    def statuses():
        return [issuer.ask("/token", claim_of(port), each).status for each in certificates]

    guest.wait_served()
    subject = f"project:{port.project}:instance:{port.instance}"
    assert verified(identity(guest), issuer)["sub"] == subject
    assert statuses() == [200, 403]

    cloud.update_port(port, options={"requested-chassis": f"{host.name},{target.name}"})
    arrived = cloud.boot(port, target)
    wait(lambda: cloud.published(target), "the target to be ready")
    assert statuses() == [200, 200]
    assert verified(identity(guest), issuer)["sub"] == subject

    cloud.update_port(port, options={"requested-chassis": target.name})
    cloud.settle()
    assert statuses() == [403, 200]
    arrived.wait_served()
    assert verified(identity(arrived), issuer)["sub"] == subject
    assert f"host {target.chassis!r}, audience 'vault'" in issuer.log()
    assert "requested-chassis" not in issuer.log()


def test_a_host_gets_nothing_by_what_rbac_lets_it_write(cloud, host, issuer):
    port = cloud.add_guest(cloud.add_network()).port
    cloud.sbctl("chassis-add", "rogue", "geneve", "192.0.2.99")
    honest, rogue, stranger = map(issuer.authority.issue, [host.chassis, "rogue", "stranger"])
    cloud.settle()

    def ask(certificate, **fields):
        reply = issuer.ask("/token", claim_of(port, **fields), certificate)
        return reply.status, json.loads(reply.body).get("error", "")

    assert f"port {port.name!r} has no requested-chassis" in ask(honest)[1]
    with cloud.northd.freeze():  # a host may write that option itself
        cloud.sbctl("set", "Port_Binding", port.name, f"options:requested-chassis={host.chassis}")
        assert "against its requested-chassis" in ask(honest)[1]
    cloud.update_port(port, options={"requested-chassis": host.name})
    cloud.settle()
    assert ask(honest) == (200, "")
    for certificate, fields in [
        (rogue, {}),
        (stranger, {}),
        (None, {}),
        (honest, {"project": "another"}),
        (honest, {"instance": "another"}),
        (honest, {"port": port.network.localport.name, "instance": port.network.namespace}),
    ]:
        assert ask(certificate, **fields)[0] == 403

    # What follows rests on this.
    [may] = (row for row in cloud.sb.rows("RBAC_Permission") if row["table"] == "Port_Binding")
    assert set(may["update"]).isdisjoint(
        ["external_ids", "requested_chassis", "requested_additional_chassis"]
    )

    rogue_row = cloud.sb.row("Chassis", name="rogue")["_uuid"]
    with host.controller.freeze(), cloud.northd.freeze():  # they would soon undo it
        for change in [f"chassis={rogue_row}", "options:requested-chassis=rogue", "options={}"]:
            cloud.sbctl("set", "Port_Binding", port.name, change)
            assert "against its requested-chassis" in ask(rogue)[1]
        # Had ovn-northd resolved the hostname to a chassis that only claims it:
        cloud.sbctl("set", "Chassis", "rogue", f"hostname={host.name}")
        changes = [f"requested_chassis={rogue_row}", f"options:requested-chassis={host.name}"]
        cloud.sbctl("set", "Port_Binding", port.name, *changes)
        assert "delete those that are stale or false" in ask(rogue)[1]


def test_nothing_is_signed_on_an_old_state_of_the_southbound(cloud, host, issuer):
    port = add_pinned_guest(cloud, host).port
    certificate = issuer.authority.issue(host.chassis)
    cloud.settle()

    def status():
        return issuer.ask("/token", claim_of(port), certificate).status

    assert status() == 200
    with cloud.sb.freeze():
        assert status() == 503
    cloud.sb.stop()
    assert status() == 503
    assert issuer.ask("/.well-known/jwks.json").status == 200
    assert issuer.ask("/healthz").status == 503
    cloud.sb.start()
    wait(lambda: status() == 200, "the issuer to connect again")

    assert issuer.log().count("RBAC is off") == 1
    cloud.sbctl("set-connection", "role=ovn-controller", "pssl:6642")
    issuer.restart()
    wait(lambda: status() == 200, "the issuer to connect")
    assert issuer.log().count("RBAC is off") == 1


def test_without_neutron_a_file_names_the_port_and_may_narrow_the_hosts(cloud, host, issuer):
    port = Port(["10.0.0.10/24"], cloud.add_plain_network("switch"))
    cloud.add_ports(port)
    cloud.update_port(port, options={"requested-chassis": host.name})
    cloud.boot(port)
    certificate = issuer.authority.issue(host.chassis)
    cloud.settle()

    def ask():
        return issuer.ask("/token", claim_of(port), certificate)

    assert ask().status == 403
    file = issuer.instance_dir / "vm.json"
    file.write_text(json.dumps(port.instance_file()))
    claims = jwt.decode(ask().seen["token"], options={"verify_signature": False})
    assert (claims["instance_id"], claims["project_id"]) == (port.instance, port.project)
    file.write_text(json.dumps(port.instance_file() | {"hosts": ["elsewhere"]}))
    assert ask().status == 403
