"""Each limit on a guest, tried on both sides, and felt by that guest alone."""

import contextlib
import http.client
import select

import pytest

from ovn_metadata.sandbox.machine import wait
from tests.functional.checks import serve
from tests.sandbox.nova import Answer

# As the manual states them.
CONNECTIONS, REQUESTS_IN_FLIGHT, BODY_BYTES, HEADER_BYTES = 64, 32, 64 * 1024, 15_000


@pytest.fixture
def neighbour(cloud, guest):
    return cloud.add_guest(guest.port.network, 11, subnets=(0, 1))


def is_readable(client, within_s):
    poller = select.poll()
    poller.register(client, select.POLLIN)
    return bool(poller.poll(1000 * within_s))


def status(client, request=b""):
    """Return the status of the next reply; 0 if the connection ends first."""
    try:
        client.sendall(request)
        reply = http.client.HTTPResponse(client)
        reply.begin()
        reply.read()
    except ConnectionError:
        return 0
    return reply.status


def get(path="/"):
    return f"GET {path} HTTP/1.1\r\nHost: a\r\n\r\n".encode()


def chunked(size):
    return (
        b"POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n"
        b"%x\r\n%s\r\n0\r\n\r\n" % (size, b"x" * size)
    )


def test_connections_and_requests_in_flight(agent, nova, guest, neighbour):
    serve(agent, guest, neighbour, settings={"metadata.backend_concurrency": 100})
    nova.answers["/never"] = Answer(delay_s=600)
    with contextlib.ExitStack() as held:
        clients = [held.enter_context(guest.connect()) for _ in range(CONNECTIONS)]
        assert [status(client, get()) for client in clients] == [200] * CONNECTIONS
        assert guest.get().status == 0
        assert neighbour.get().instance == neighbour.instance

        for count, client in enumerate(clients[:REQUESTS_IN_FLIGHT], 1):
            assert status(clients[-1], get()) == 200
            client.sendall(get("/never"))
            wait(lambda n=count: [r["path"] for r in nova.requests].count("/never") == n, "Nova")
        assert status(clients[-1], get()) == 429
        assert guest.get(v6=True).status == 429
        assert neighbour.get().instance == neighbour.instance


def test_a_guest_that_reads_slowly_holds_little_of_our_memory(agent, nova, guest, neighbour):
    def peak_mib():
        return int(agent.proxies()[0].status["VmHWM"].split()[0]) / 1024

    serve(agent, guest, neighbour)
    nova.answers["/large"] = Answer(body=bytes(16 * 2**20))
    before = peak_mib()
    with contextlib.ExitStack() as held:
        statuses = []
        for _ in range(CONNECTIONS - 4):
            (client := held.enter_context(guest.connect())).sendall(get("/large"))
            statuses.append(client.recv(12)[-3:])
        assert statuses == [b"200"] * 3 + [b"429"] * (CONNECTIONS - 7)
        assert peak_mib() - before < 64
        report = agent.tool("status")
        assert report.returncode == 1 and f"{guest.instance} has too many bytes" in report.stdout
        assert guest.get().status == 200
        with neighbour.connect() as client:
            client.sendall(get("/large"))
            assert client.recv(12).endswith(b"200")
    guest.wait_status(200, path="/large", timeout_s=60)
    wait(lambda: agent.tool("status").returncode == 0, "status to be content")


def test_a_guest_cannot_use_up_its_networks_connections_with_invented_addresses(cloud, agent):
    network = cloud.add_network()
    greedy, modest = (cloud.add_guest(network, number, secure=False) for number in (10, 11))
    invented = [network.ip(number) for number in range(100, 118)]
    greedy.run("\n".join(f"ip address add {ip}/24 dev eth0" for ip in invented))
    serve(agent, greedy, modest)
    with contextlib.ExitStack() as held:
        for ip in invented:
            with contextlib.suppress(OSError):
                for _ in range(CONNECTIONS):
                    held.enter_context(greedy.connect(source=ip, timeout_s=2))
        assert modest.get(timeout_s=10).instance == modest.instance


def test_sizes(agent, nova, guest):
    serve(agent, guest)
    assert len(guest.get(method="POST", body=b"x" * BODY_BYTES).seen["body"]) == BODY_BYTES
    assert guest.get(headers={"Cookie": "x" * HEADER_BYTES}).status == 200
    assert guest.get(headers={f"X-{n}": "" for n in range(95)}).status == 200
    with guest.connect() as client:
        assert status(client, chunked(BODY_BYTES)) == 200
    asked = len(nova.requests)
    assert guest.get(method="POST", body=b"x" * (BODY_BYTES + 1)).status == 413
    assert guest.get(headers={"Cookie": "x" * 16384}).status in (400, 431)
    assert guest.get(headers={f"X-{n}": "" for n in range(102)}).status in (400, 431)
    with guest.connect() as client:
        assert status(client, chunked(BODY_BYTES + 1)) == 413
    with guest.connect() as client:  # it is refused without waiting for the body
        assert (
            status(
                client,
                b"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 9999999\r\n\r\n" + b"x" * 20000,
            )
            == 413
        )
    assert len(nova.requests) == asked


def test_time(agent, nova, guest):
    serve(
        agent,
        guest,
        settings={
            "metadata_haproxy.timeout_http_request": 2,
            "metadata_haproxy.timeout_http_keep_alive": 2,
            "metadata_haproxy.timeout_server": 3,
            "metadata_haproxy.timeout_client": 5,
        },
    )
    post = b"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 40000\r\n\r\n" + b"x" * 40000
    with contextlib.ExitStack() as held:
        slow, idle, *stalled = (held.enter_context(guest.connect()) for _ in range(5))
        for client, sent in zip([slow, *stalled], [10, 10, 100, 30000], strict=True):
            client.sendall(post[:sent])
        assert status(idle, get()) == 200
        assert not is_readable(slow, 0.5)
        assert status(slow, post[10:]) == 200
        for client in stalled:
            client.settimeout(15)  # well short of the default time-outs
        assert [status(client) for client in stalled[:2]] == [408, 408]
        # A body that overflows haproxy's buffer is passed on as it comes, on another clock:
        # the server's in haproxy 2.6, and the client's in 3.0.
        assert status(stalled[2]) in (400, 408, 504)
        assert idle.recv(1) == b""


def rate_limits(versions, base, burst):
    options = {
        "rate_limit_enabled": True,
        "ip_versions": versions,
        "base_window_duration": base[0],
        "base_query_rate_limit": base[1],
        "burst_window_duration": burst[0],
        "burst_query_rate_limit": burst[1],
    }
    return {f"metadata_rate_limiting.{name}": value for name, value in options.items()}


@pytest.mark.parametrize(
    "versions, base, burst", [("4,6", (600, 5), (1, 100)), ("6", (600, 100), (300, 5))]
)
def test_rates(cloud, agent, guest, neighbour, versions, base, burst):
    twin = cloud.add_guest(cloud.add_network())
    agent.start(rate_limits(versions, base, burst))
    wait(lambda: len(cloud.published()) == 2, "both networks to be served")
    cloud.settle()
    for version in "46":
        sixth = 429 if version in versions else 200
        assert [guest.get(v6=version == "6").status for _ in range(6)] == [200] * 5 + [sixth]
        assert neighbour.get(v6=version == "6").instance == neighbour.instance
    assert twin.get().instance == twin.instance
