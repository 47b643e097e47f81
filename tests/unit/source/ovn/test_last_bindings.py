"""The stored format of the last bindings. tests/unit/system tests how the file is kept."""

import json
import os

import pytest

from ovn_metadata.ovn.southbound.bindings import Binding, LocalBinding
from ovn_metadata.ovs.session import Position
from ovn_metadata.sandbox.machine import wait
from ovn_metadata.source.ovn.last_bindings import LastBindings
from ovn_metadata.system import boot_state

FIELDS = ["name", "type", "datapath", "parent", "device_id", "project", "cidrs", "mtu", "dynamic"]
ROW = LocalBinding(Binding(macs=("mac",), **{name: name for name in FIELDS}), "red", "plug")
LINE = [[*FIELDS[:4], ["mac"], *FIELDS[4:]], "red", "plug"]  # as every release has written it
BOOT = boot_state.BOOT_ID.read_text().strip()


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(boot_state, "MEMORY", tmp_path / "memory")
    boot_state.MEMORY.mkdir()
    return tmp_path / "bindings.jsonl"


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        ({"format": 1}, [ROW]),  # the first release
        ({"format": 1, "boot": BOOT}, [ROW]),  # the second
        ({"format": 1, "boot": "an earlier one"}, []),
        ({"format": 2, "boot": BOOT}, []),
    ],
)
def test_format_1_opens_unless_the_host_has_rebooted(path, header, rows):
    path.write_text(f"{json.dumps(header)}\n{json.dumps(LINE)}")
    assert (LastBindings(path).load(), LastBindings(path).position()) == (rows, Position())


def test_it_writes_format_1_with_the_position(path):
    last, other, position = LastBindings(path), ROW._replace(plug_id="other"), Position("c", 7, 1.5)
    last.save({"a": other, "b": other}, Position())
    last.save({"a": None, "b": ROW._replace(why_pending="not stored")}, position)
    wait(lambda: not os.listdir(boot_state.MEMORY), "the file to be written")
    header, *lines = map(json.loads, path.read_text().splitlines())
    assert (header["format"], lines) == (1, [LINE])
    assert (LastBindings(path).load(), LastBindings(path).position()) == ([ROW], position)
