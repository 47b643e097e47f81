import contextlib
import http.client
import json
import re
import signal
import socket
import subprocess
import sys

import pytest

from ovn_metadata.http import wire
from ovn_metadata.model import Caller
from ovn_metadata.proxy.backends import signing
from tests.unit.store.samples import ID, WEB1

SIGNED = signing.identity_headers("s3cret", Caller(ID, "2222222222224222822222222222abcd", "::1"))
META_DATA = "/openstack/latest/meta_data.json"


@pytest.fixture
def with_secret(config):
    config.write_text(config.read_text() + "metadata_proxy_shared_secret = s3cret\n")


@pytest.fixture
def ask(config, folder, with_secret):
    (folder / "a.yaml").write_text(WEB1)
    with subprocess.Popen(
        [
            *["prlimit", "--nofile=64:"],  # a soft limit, which it is to raise
            sys.executable,
            "-m",
            "ovn_metadata.cmd.main",
            "--config-file",
            config,
            "serve",
            "--listen",
            "127.0.0.1:0",
        ],
        stderr=subprocess.PIPE,
        text=True,
    ) as server:
        try:
            port = re.search(r"serving .* at http://127.0.0.1:(\d+)", server.stderr.readline())[1]
            client = http.client.HTTPConnection("127.0.0.1", int(port), timeout=60)

            def request(path, headers=SIGNED, method="GET"):
                client.request(method, path, headers=headers)
                response = client.getresponse()
                return response.status, response.read()

            request.port = int(port)
            yield request
            client.close()
        finally:
            server.send_signal(signal.SIGTERM)
        assert "s3cret" not in server.stderr.read()
    assert server.returncode == 0


def test_it_holds_more_connections_than_its_soft_limit_of_descriptors(ask):
    with contextlib.ExitStack() as held:
        for _ in range(100):
            client = held.enter_context(socket.create_connection(("127.0.0.1", ask.port), 20))
            client.sendall(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n")
            assert client.recv(12) == b"HTTP/1.1 200"


def test_only_a_signed_request_is_answered(ask):
    assert ask("/", {})[1].endswith(b"latest")
    assert ask(META_DATA, method="HEAD") == (200, b"")
    assert ask("/latest/meta-data/hostname") == (200, b"web1.example.org")
    assert ask("/%ff")[0] == 404
    for header in ["X-Instance-ID", "X-Tenant-ID", "X-Instance-ID-Signature"]:
        assert ask(META_DATA, {key: SIGNED[key] for key in SIGNED if key != header})[0] == 400
    for wrong in ["é", signing.signature("", ID), signing.signature("s3cret", "other")]:
        assert ask(META_DATA, SIGNED | {"X-Instance-ID-Signature": wrong})[0] == 403
    assert ask(META_DATA, SIGNED | {"X-Tenant-ID": "theirs"})[0] == 404
    assert ask(META_DATA, signing.identity_headers("s3cret", Caller("other", "p", "")))[0] == 404


def test_the_next_request_sees_a_device_come_and_go(ask, tool):
    for action, count in [("attach", 4), ("detach", 3)] * 3:
        tool(f"device {action} web1 disk --serial new --tag t")
        assert len(json.loads(ask(META_DATA)[1])["devices"]) == count


def test_a_guard_is_met_by_the_hypervisor_or_the_guest_waits(ask, folder):
    (folder / "a.yaml").write_text(f"{WEB1}\nguard: {{hop_limit: 1}}")
    plain = {key: value for key, value in SIGNED.items() if key != wire.CALLER}
    assert ask(META_DATA, plain)[0] == 503
    for said, status in [('["", false, 2, true]', 503), ("[", 503), ('["", false, 1, false]', 200)]:
        assert ask(META_DATA, plain | {wire.CALLER: said})[0] == status


def test_an_empty_secret_is_refused(tool):
    result = tool("serve --listen 127.0.0.1:0")
    assert result.status == 2
    assert "metadata_proxy_shared_secret is empty" in result.err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--tls-key k", "need --tls-cert"),
        ("--tls-cert missing.pem", "missing.pem: No such file"),
        (f"--tls-cert {__file__}", "not PEM"),
        ("--listen 8775", "is not HOST:PORT"),
    ],
    ids=["key", "missing", "garbage", "listen"],
)
def test_wrong_flags_are_explained(tool, with_secret, flags, cause):
    result = tool(f"serve {flags} --listen 127.0.0.1:0")
    assert result.status == 2
    assert cause in result.err


def test_a_port_in_use_is_explained(tool, with_secret):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = tool(f"serve --listen 127.0.0.1:{taken.getsockname()[1]}")
    assert result.status == 1
    assert "Address already in use" in result.err
