"""The issuer in service: rotation, outages, certificates, and what it costs a host."""

import concurrent.futures
import datetime
import json
import signal
import threading
from pathlib import Path

import jwt
import pytest

from ovn_metadata.sandbox.issuer import ADDRESS, Issuer, container_in, identity, session
from ovn_metadata.sandbox.machine import wait
from ovn_metadata.sandbox.tls import Authority, Identity
from tests.sandbox.nova import Answer
from tests.system.identity.conftest import add_pinned_guest, key_set, verified


@pytest.fixture
def guest(cloud, host, agent, issuer):
    made = add_pinned_guest(cloud, host)
    agent.start(issuer.admit(host))
    made.wait_served()
    return made


def test_a_rotation_under_load_fails_no_request_and_no_verifier(cloud, host, guest, issuer):
    twin = Issuer(host, issuer.authority, 8444)
    twin.start()
    guests = [
        guest,
        *(add_pinned_guest(cloud, host, guest.port.network, number) for number in range(11, 18)),
    ]
    for each in guests:
        each.wait_served()
    replies, done = [], threading.Event()

    def load(asker):
        while not done.wait(0.3):  # which keeps it within its allowance
            replies.append(identity(asker))

    def signers():
        return [
            jwt.get_unverified_header(each.body)["kid"] for each in replies[:] if each.status == 200
        ]

    with concurrent.futures.ThreadPoolExecutor(len(guests)) as pool:
        loads = [pool.submit(load, each) for each in guests]
        try:
            wait(lambda: len(replies) > 20, "the load")
            command = [*issuer.tool, "rotate", "--sign-after=10", "--format=json"]
            old, new = json.loads(host.run(command))["keys"]
            cache = key_set(twin)  # a verifier's, from the other issuer, and never refreshed
            wait(lambda: signers().count(new["id"]) > 20, "the new key to sign")
        finally:
            done.set()
    assert not any(each.result() for each in loads)
    for keys in (cache, key_set(issuer)):
        assert len({verified(each, issuer, keys)["jti"] for each in replies}) == len(replies)
    change = datetime.datetime.fromisoformat(new["signs_from"]).timestamp()
    is_early = [verified(each, issuer, cache)["iat"] < change for each in replies]
    assert signers() == [(old if each else new)["id"] for each in is_early]
    assert not any(each.body.decode() in issuer.log() for each in replies)


def test_only_identity_fails_while_the_issuer_or_the_backend_is_away(agent, nova, guest, issuer):
    verified(identity(guest), issuer)
    issuer.restart()  # which closes the agent's idle connection
    verified(identity(guest), issuer)
    with issuer.freeze():
        assert identity(guest).status == 503
    issuer.stop()
    assert identity(guest).status == 503
    assert guest.get(headers=session(guest)).instance == guest.instance
    agent.wait_for_log(f"cannot ask the issuer at {issuer.url}")
    issuer.start()
    verified(identity(guest), issuer)

    signed = issuer.log().count("signed token")
    nova.stop()
    assert identity(guest).status == 503
    nova.start()
    # Nova's answer where a tenant has put another's instance in `device_id`.
    nova.answers["/openstack/latest/meta_data.json"] = Answer(404, b"")
    wait(lambda: identity(guest).status == 404, "the backend to be heard again")
    assert issuer.log().count("signed token") == signed


def test_certificates_of_ovs_pki_serve_and_those_of_other_authorities_do_not(
    host, agent, guest, issuer, need
):
    need("ovs-pki")
    pki = f"cd {host.directory}; ovs-pki --dir=pki --log=pki.log --batch"
    host.run(f"{pki} init; {pki} req+sign hv1 switch")  # whose common name is "hv1 id:UUID"
    file = {"id": guest.instance, "project": guest.project, "hosts": ["hv1"]}
    (issuer.instance_dir / "vm.json").write_text(json.dumps(file))
    own = Identity(*(host.directory / f"hv1-{part}.pem" for part in ("cert", "privkey")))
    agent.configure({"identity.certificate": None, "identity.private_key": None})
    agent.configure({"ovn.ovn_sb_certificate": own.certificate, "ovn.ovn_sb_private_key": own.key})
    agent.restart()
    guest.wait_served()
    wait(lambda: identity(guest).status == 503, "an unknown authority to be refused")
    issuer.wait_for_log("with 403: its certificate is bad")

    issuer.command = [*issuer.command, f"--tls-client-ca={host.directory}/pki/switchca/cacert.pem"]
    issuer.restart()
    verified(identity(guest), issuer)

    impostor = Authority(host, "other").issue(ADDRESS)
    issuer.stop()
    flags = [f"--tls-cert={impostor.certificate}", f"--tls-key={impostor.key}"]
    host.spawn("impostor", [*issuer.command, *flags]).wait_for_log("serving tokens")
    assert identity(guest).status == 503
    agent.wait_for_log("certificate verify failed")


@pytest.mark.parametrize("datapath", ["namespace", "flow"])
def test_a_container_gets_its_guest_s_data_but_a_token_only_if_allowed(
    cloud, host, agent, issuer, datapath
):
    guest = add_pinned_guest(cloud, host, cloud.add_network("10.0.0.0/24"))
    pod, path = container_in(guest), "/latest/identity?audience=vault"
    agent.start({"metadata.datapaths": datapath, **issuer.admit(host)})
    pod.wait_served()
    verified(identity(guest), issuer)
    assert pod.get(path, headers=session(pod), timeout_s=2).status == 0
    assert issuer.log().count("signed token") == 2  # so it was the reply that did not arrive
    agent.configure({"identity.allow_containers": True})
    agent.send_signal(signal.SIGHUP)
    verified(pod.wait_status(200, path=path, headers=session(pod), timeout_s=2), issuer)


def test_a_new_authority_on_both_sides_applies_with_no_signal(host, guest, issuer):
    verified(identity(guest), issuer)
    old, new = issuer.authority, Authority(host, "new")
    for name in (ADDRESS, host.chassis):
        for file in new.issue(name):
            file.replace(old.certificate.with_name(file.name))
    new.certificate.replace(old.certificate)
    wait(lambda: issuer.ask("/healthz").status == 200, "the new certificate")
    issuer.restart()  # or the agent's open connection would serve
    wait(lambda: identity(guest).status == 200, "the agent to take its new files")
    verified(identity(guest), issuer)


def memory(pid):
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as file:
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            if " rw-p " in line:
                start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
                file.seek(start)
                yield file.read(end - start)


def test_the_proxy_never_has_the_host_s_key_nor_a_hypervisor_the_library(agent, guest, issuer):
    verified(identity(guest), issuer)
    key = agent.settings["identity.private_key"]
    traces = [bytes(key), key.read_bytes().splitlines()[2]]
    [proxy] = agent.proxies()
    assert any(traces[0] in part for part in memory(agent.pid))
    assert not any(trace in part for part in memory(proxy.pid) for trace in traces)
    for process in agent.processes():
        assert "/cryptography/" not in Path(f"/proc/{process.pid}/maps").read_text()
