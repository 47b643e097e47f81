"""The hand-packed requests whose mistakes would harm what is not ours."""

import socket

import pytest

from ovn_metadata.host.kernel import netlink


def test_links_that_are_deleted_together_take_no_other_along(host):
    with netlink.Socket() as kernel:
        for name in "abc":
            kernel.add_veth(f"{name}0", f"{name}1")
        indices = [kernel.link(name).ifindex for name in ("a0", "b0")]
        before = set(host.links())
        kernel.delete_links([*indices, 9999])
    assert before - set(host.links()) == {"a0", "a1", "b0", "b1"}


def test_only_the_connections_of_the_named_address_are_aborted(host):
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname(), 10, ("127.0.0.2", 0)) as named,
        socket.create_connection(server.getsockname(), 10, ("127.0.0.3", 0)) as other,
    ):
        netlink.abort_connections(["127.0.0.2"])
        with pytest.raises(ConnectionResetError):
            named.recv(1)
        assert {each.peer_ip for each in netlink.tcp_sockets()} == {"127.0.0.1", "127.0.0.3"}
        other.sendall(b"x")
