"""Each test shows a library's defect. When one fails, remove its workaround from compat.py."""

import importlib.util
import json
import os
import queue
import resource
import socket
import sys
import threading
import time
import uuid
from unittest import mock

import ovs.json
import pytest
from oslo_log import log
from ovs import stream
from ovs.db import idl
from ovsdbapp.backend.ovs_idl import connection

from ovn_metadata.system import compat

ANY_NUMBER = {"min": 0, "max": "unlimited"}
COLUMNS = {
    "peers": {"type": {"key": {"type": "uuid", "refTable": "T"}, **ANY_NUMBER}},
    "ids": {"type": {"key": "string", "value": "string", **ANY_NUMBER}},
}
SCHEMA = {"name": "D", "version": "1.0.0", "tables": {"T": {"columns": COLUMNS}}}
ELSEWHERE = uuid.uuid4()
IDS = {f"key{number}": "value" for number in range(100)}


def unpatched(name):
    spec = importlib.util.find_spec(name)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def new_idl(address):
    helper = idl.SchemaHelper(schema_json=SCHEMA)
    helper.register_all()
    return idl.Idl(address, helper)


def run_until(client, is_done):
    deadline = time.monotonic() + 30
    while not is_done():
        assert time.monotonic() < deadline
        client.run()


@pytest.fixture
def monitoring(tmp_path):
    """The library's IDL with one row, and the server's end of its connection."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{tmp_path}/db")
        listener.listen()
        client = new_idl(f"unix:{tmp_path}/db")
        run_until(client, lambda: client.state == client.IDL_S_SERVER_SCHEMA_REQUESTED)
        server = listener.accept()[0]
    row = {"peers": ["uuid", str(ELSEWHERE)], "ids": ["map", list(IDS.items())]}
    for reply, is_taken in [
        (
            {"error": "no _Server"},
            lambda: client.state != client.IDL_S_SERVER_SCHEMA_REQUESTED,
        ),
        ({"result": {"T": {str(uuid.uuid4()): {"new": row}}}}, client.has_ever_connected),
    ]:
        request = json.loads(server.recv(65536))
        server.sendall(json.dumps({"id": request["id"], **reply}).encode())
        run_until(client, is_taken)
    with server:
        yield client, server
    client.close()


def test_oslo_config_takes_a_byte_order_mark_for_text(tmp_path):
    cfg, path = unpatched("oslo_config.cfg"), tmp_path / "conf"
    path.write_text("[DEFAULT]\n", "utf-8-sig")
    with pytest.raises(cfg.ConfigFileParseError):
        cfg.ConfigOpts()(["--config-file", str(path)])


def test_oslo_config_does_not_tell_the_command_line_that_it_read(tmp_path):
    conf, flags = unpatched("oslo_config.cfg").ConfigOpts(), ["--config-dir", str(tmp_path)]
    conf(flags)
    assert compat.command_line_of(conf) == flags
    assert flags not in [value for name, value in vars(conf).items() if not name.startswith("_")]


def test_oslo_log_has_no_journal_and_no_public_list_of_its_options():
    assert unpatched("oslo_log.handlers").journal is None
    assert not hasattr(log, "list_opts")
    assert "use_journal" in [option.dest for option in compat.log_options()]


def test_ovs_cannot_wait_for_a_descriptor_above_1023():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
    poller = unpatched("ovs.poller")
    with socket.socket(socket.AF_UNIX) as low, open(os.dup2(low.fileno(), 2000), "rb") as high:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        waiting = poller.SelectPoll()
        waiting.register(high.fileno(), poller.POLLIN)
        with pytest.raises(ValueError, match="out of range"):
            waiting.poll(0)


def test_ovs_resolves_no_name():
    assert unpatched("ovs.dns_resolve").resolve("localhost") is None
    assert compat.resolve("localhost") in ("127.0.0.1", "::1")


def test_ovs_parses_json_in_python():
    assert ovs.json.PARSER == ovs.json.PARSER_PY


def test_a_row_hides_references_and_its_table_and_converts_a_map_call_by_call(monitoring):
    [row] = monitoring[0].tables["T"].rows.values()
    assert row.peers == [] and compat.references(row, "peers") == [ELSEWHERE]
    assert not hasattr(row, "table") and compat.table_of(row) == "T"
    calls = []
    sys.setprofile(lambda frame, event, _: calls.append(event))
    ids = row.ids
    sys.setprofile(None)
    assert ids == compat.string_map(row, "ids") and calls.count("call") > len(IDS)


def test_ovsdbapp_does_not_stop_while_a_transaction_is_queued():
    link = connection.Connection(None, 1)
    link.is_running, link.thread = True, mock.Mock()
    link.txns.put("a transaction")
    stopping = threading.Thread(target=link.stop, args=[0])
    stopping.start()
    stopping.join(0.2)
    was_blocked = stopping.is_alive()
    queue.Queue.get(link.txns)
    stopping.join()
    assert was_blocked


def test_the_idl_keeps_its_session_to_itself(tmp_path):
    assert not hasattr(new_idl(f"unix:{tmp_path}/db"), "session")


def test_the_idl_raises_over_a_missing_tls_file(tmp_path, monkeypatch):
    for name in ("private_key", "certificate", "ca_cert"):
        monkeypatch.setattr(stream.Stream, f"_SSL_{name}_file", str(tmp_path / "missing"))
    with socket.create_server(("127.0.0.1", 0)) as ours, pytest.raises(FileNotFoundError):
        new_idl(f"ssl:127.0.0.1:{ours.getsockname()[1]}").run()


def test_the_idl_takes_a_stray_reply_for_an_ack(monitoring):
    client, server = monitoring
    before = client.cond_seqno
    server.sendall(b'{"id": "ping", "result": [], "error": null}')
    client.run()
    assert client.cond_seqno == before + 1


def test_the_idl_says_that_it_monitors_while_it_is_disconnected(monitoring):
    client, server = monitoring
    server.close()
    run_until(client, lambda: not client._session.is_connected())
    assert client.state == client.IDL_S_MONITORING


def test_the_idl_promises_two_acks_for_one_condition_and_spins_until_it_can_send_it(tmp_path):
    client, waiting = new_idl(f"unix:{tmp_path}/db"), mock.Mock()
    assert client.cond_change("T", []) == client.cond_seqno + 2
    client.wait(waiting)
    waiting.immediate_wake.assert_called()
