"""The agent's cost follows this host: the southbound never sends it the rest of the cloud."""

import contextlib
import select
import socket
import threading

import pytest

from ovn_metadata.sandbox.ports import Port


class Recorder:
    """Stands between clients and a UNIX socket, and keeps all that the server sends."""

    def __init__(self, path, server_path):
        self.address, self.received = f"unix:{path}", bytearray()
        self.listener = socket.create_server(str(path), family=socket.AF_UNIX)
        threading.Thread(target=self._accept, args=[str(server_path)], daemon=True).start()

    def _accept(self, server_path):
        with contextlib.suppress(OSError):
            while True:
                client, server = self.listener.accept()[0], socket.socket(socket.AF_UNIX)
                server.connect(server_path)
                threading.Thread(target=self._relay, args=[client, server], daemon=True).start()

    def _relay(self, client, server):
        with client, server, contextlib.suppress(OSError):
            while True:
                sender = select.select([client, server], [], [])[0][0]
                if not (data := sender.recv(65536)):
                    return
                if sender is server:
                    self.received += data
                (client if sender is server else server).sendall(data)


@pytest.fixture
def recorder(cloud, host):
    made = Recorder(host.directory / "recorder.sock", cloud.sb.path)
    yield made
    made.listener.shutdown(socket.SHUT_RDWR)
    made.listener.close()


def test_no_row_of_another_hosts_port_is_ever_sent_to_it(cloud, agent, recorder):
    shared, foreign = cloud.add_network(), cloud.add_network()
    remote = [
        Port([network.cidr(number)], network)
        for network in (shared, foreign)
        for number in range(100, 110)
    ]
    cloud.add_ports(*remote)
    guest = cloud.add_guest(shared)
    cloud.settle()
    cloud.sbctl(
        "chassis-add",
        "far-away",
        "geneve",
        "192.0.2.99",
        *(word for port in remote for word in ("--", "lsp-bind", port.name, "far-away")),
    )
    agent.start({"ovn.ovn_sb_connection": recorder.address})
    guest.wait_served()

    for port in remote:
        port.project = "changed"
        cloud.update_port(port)
    later = cloud.add_guest(shared, 11)  # rows come in order, so the changes would be here by then
    later.wait_served()

    received = recorder.received.decode()
    assert guest.port.name in received and later.port.name in received
    unwanted = ["far-away", foreign.id, *(port.name for port in remote)]
    assert [text for text in unwanted if text in received] == []
