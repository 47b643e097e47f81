"""The built-in store as a guest sees it: through the agent, from local files and from `serve`."""

import contextlib
import os
import signal
import socket
import ssl
import stat
import urllib.parse

import pytest

from ovn_metadata.sandbox.machine import wait
from ovn_metadata.sandbox.tls import Authority
from tests.unit.store.samples import KEY

PASSWORD = "/openstack/latest/password"
PORT = 8443


def tags(guest):
    return [device.get("tags") for device in guest.get().seen["devices"]]


def check_a_device_comes_and_goes(agent, guest):
    for action, expected in [("attach", [None, ["db"]]), ("detach", [None])]:
        done = agent.tool("device", action, guest.instance, "disk", "--serial", "1", "--tag", "db")
        assert done.returncode == 0, done.stderr
        assert tags(guest) == expected


def check_the_boot_is_reported(agent, guest):
    (agent.instance_dir / "profiles").mkdir()
    (agent.instance_dir / "profiles/default.yaml").write_text("report_boot: true")
    assert b"/ovn-metadata/boot" in guest.get("/openstack/latest/vendor_data2.json").body
    report = {"method": "POST", "body": urllib.parse.urlencode({"pub_key_ed25519": KEY}).encode()}
    assert [guest.get("/ovn-metadata/boot", **report).status for _ in range(2)] == [200, 200]
    assert agent.tool("instance", "wait", guest.instance).stdout == f"{guest.ip}\n"
    assert agent.tool("instance", "known-hosts").stdout.endswith(f",{guest.ip} {KEY}\n")


@pytest.fixture
def guests(cloud, agent):
    network = cloud.add_network("10.0.0.0/24")
    made = [cloud.add_guest(network, number) for number in [10, 11]]
    for guest in made:
        agent.write_instance(guest.port.instance_file())
    return made


def test_the_local_backend_follows_the_files_and_keeps_a_password(agent, guests):
    guest, neighbour = guests
    agent.start({"metadata.backend": "local"})
    guest.wait_served()
    check_a_device_comes_and_goes(agent, guest)

    path, user_data = agent.instance_dir / f"{guest.instance}.json", bytes(range(256)) * 4096
    (agent.instance_dir / "data").write_bytes(user_data)
    path.write_text(path.read_text().replace("{", '{"user_data_file": "data",', 1), "utf-16")
    assert guest.get("/latest/user-data").body == user_data

    path.chmod(0o600)  # the proxy is nobody, and opens no instance file
    assert guest.get().instance == guest.instance

    assert guest.get(PASSWORD, method="POST", body=b"secret").status == 200
    agent.kill()
    agent.kill_all()
    agent.start()
    for each in guests:
        each.wait_served()
    assert guest.get(PASSWORD, method="POST", body=b"other").status == 409
    assert (guest.get(PASSWORD).body, neighbour.get(PASSWORD).body) == (b"secret", b"")

    check_the_boot_is_reported(agent, guest)

    text = path.read_text("utf-16")
    path.unlink()
    assert guest.get().status == 404
    path.write_text(text.replace("{", '{"hostnme": "x",', 1))
    assert guest.get().status == 503
    assert neighbour.get().instance == neighbour.instance


def test_a_port_whose_file_is_among_many_new_ones_never_gets_404(cloud, agent):
    network = cloud.add_network("10.0.0.0/24")
    guest = cloud.add_guest(network, 10)
    cloud.nbctl(
        "remove", "Logical_Switch_Port", guest.port.name, "external_ids", '"neutron:device_id"'
    )
    agent.start({"metadata.backend": "local"})
    guest.wait_status(404)
    for number in range(2000):
        (agent.instance_dir / f"{number}.yaml").write_text(f"id: i{number}")
    agent.write_instance(guest.port.instance_file())
    seen = []
    wait(lambda: seen.append(guest.get().status) or seen[-1] == 200, "the answer", 60)
    assert 404 not in seen


def test_serve_stands_in_for_nova_over_mutual_tls(host, agent, guests):
    guest, neighbour = guests
    authority = Authority(host)
    server, client = authority.issue("127.0.0.1"), authority.issue("hypervisor")
    serve = host.spawn(
        "serve",
        agent.tool_argv(
            "serve",
            "--listen",
            f"127.0.0.1:{PORT}",
            "--tls-cert",
            server.certificate,
            "--tls-key",
            server.key,
            "--tls-client-ca",
            authority.certificate,
        ),
    )
    serve.wait_for_log(f"serving the instances of {agent.instance_dir} at https://127.0.0.1:{PORT}")
    agent.start(
        {
            "nova_metadata_host": "127.0.0.1",
            "nova_metadata_port": PORT,
            "nova_metadata_protocol": "https",
            "auth_ca_cert": authority.certificate,
            "nova_client_cert": client.certificate,
            "nova_client_priv_key": client.key,
        }
    )
    for each in guests:
        each.wait_served()
    check_a_device_comes_and_goes(agent, guest)
    check_the_boot_is_reported(agent, guest)

    assert guest.get(PASSWORD, method="POST", body=b"secret").status == 200
    assert serve.stop() == 0
    serve.start()
    guest.wait_served()
    assert guest.get(PASSWORD, method="POST", body=b"other").status == 409
    assert (guest.get(PASSWORD).body, neighbour.get(PASSWORD).body) == (b"secret", b"")

    trusted = authority.certificate.read_text()

    def serial_seen_by(identity):
        context = ssl.create_default_context(cadata=trusted)
        if identity:
            context.load_cert_chain(*identity)
        with host.inside():
            plain = socket.create_connection(("127.0.0.1", PORT), timeout=30)
        with context.wrap_socket(plain, server_hostname="127.0.0.1") as secure:
            secure.sendall(b"GET / HTTP/1.0\r\n\r\n")
            return (
                secure.recv(100).startswith(b"HTTP/1.1 200")
                and secure.getpeercert()["serialNumber"]
            )

    with pytest.raises(OSError):
        serial_seen_by(None)
    first = serial_seen_by(client)
    server.key.write_text("half a key")
    serve.send_signal(signal.SIGHUP)
    serve.wait_for_log("keeping the old certificate")
    assert first and serial_seen_by(client) == first
    authority.issue("127.0.0.1")
    wait(lambda: serial_seen_by(client) not in (False, first), "the new certificate")

    def is_refused():
        with contextlib.suppress(OSError):
            return not serial_seen_by(client)
        return True

    authority.certificate.write_bytes(server.certificate.read_bytes())  # no client's CA
    wait(is_refused, "the new authority")


def test_a_guard_that_only_serve_has_withdraws_even_the_last_good_answer(host, agent, guests):
    guest, neighbour = guests
    serve = host.spawn("serve", agent.tool_argv("serve", "--listen", f"127.0.0.1:{PORT}"))
    serve.wait_for_log("serving the instances")
    agent.start({"nova_metadata_port": PORT, "metadata.instance_dir": host.directory / "none"})
    guest.wait_served()
    agent.write_instance(guest.port.instance_file() | {"guard": {"refuse_forwarded": True}})
    assert guest.get().status == 503
    neighbour.wait_served()
    agent.configure({"guard.refuse_forwarded": True})
    agent.send_signal(signal.SIGHUP)
    guest.wait_served()
    assert guest.get(headers={"Forwarded": "for=a"}).status == 403


@contextlib.contextmanager
def hanging(host, directory):
    """Mount a FUSE file system that has no server. It hangs as a hard NFS mount does."""
    os.mknod(device := f"/dev/fuse-{host.name}", stat.S_IFCHR | 0o600, os.makedev(10, 229))
    options = "fd=0,rootmode=40000,user_id=0,group_id=0"
    script = f'exec 0<>{device}; mount -i -t fuse -o {options} x "$0" && echo ready; exec sleep 600'
    holder = host.spawn("fuse", ["sh", "-c", script, directory])
    try:
        holder.wait_for_log("ready")
        yield
    finally:
        holder.kill()
        host.attempt(["umount", "-i", "-l", "--no-canonicalize", directory])


def test_a_directory_that_hangs_stops_neither_the_loop_nor_novas_guests(host, cloud, agent, nova):
    network = cloud.add_network("10.0.0.0/24")
    guest = cloud.add_guest(network, 10)
    with hanging(host, agent.instance_dir):
        agent.start()
        guest.wait_served()
        cloud.add_guest(network, 11).wait_served()
        assert "instance_directory" in [each["kind"] for each in agent.status()["conditions"]]
    wait(lambda: not agent.status()["conditions"], "the directory to be read")


def test_clear_text_beyond_loopback_needs_a_flag(host, agent):
    refused = agent.tool(
        "serve", "--listen", f"127.0.0.1:{PORT + 1}", "--listen", f"0.0.0.0:{PORT}"
    )
    assert (refused.returncode, "or else --insecure" in refused.stderr) == (2, True)
    argv = agent.tool_argv("serve", "--listen", f"0.0.0.0:{PORT}", "--insecure")
    host.spawn("serve", argv).wait_for_log(f"at http://0.0.0.0:{PORT}")
