import json
import os

import pytest

from ovn_metadata.ovn.southbound.bindings import Binding
from ovn_metadata.sandbox.machine import wait
from ovn_metadata.source.ovn import last_bindings
from ovn_metadata.source.ovn.last_bindings import LastBindings, Remembered

FIELDS = ["name", "type", "datapath", "parent", "device_id", "project", "cidrs", "mtu", "dynamic"]
ROW = Remembered(Binding(macs=("mac",), **{name: name for name in FIELDS}), "red", "plug")
LINE = [[*FIELDS[:4], ["mac"], *FIELDS[4:]], "red", "plug"]  # as the first release has it
OTHER = ROW._replace(plug_id="other")


@pytest.fixture
def memory(tmp_path, monkeypatch):
    monkeypatch.setattr(last_bindings, "MEMORY", tmp_path / "memory")
    last_bindings.MEMORY.mkdir()
    return last_bindings.MEMORY


@pytest.fixture
def path(tmp_path, memory):
    return tmp_path / "state" / "bindings.jsonl"


def saved(path, *changes):
    last = LastBindings(path)
    last.start()
    for changed in changes:
        last.save(changed)
    return LastBindings(path)


def test_format_1_is_read_and_written(path, memory):
    path.parent.mkdir()
    path.write_text(f'{{"format": 1}}\n{json.dumps(LINE)}')
    assert LastBindings(path).load() == [ROW]
    later = saved(path, {"a": OTHER, "b": OTHER}, {"a": None, "b": ROW})
    wait(lambda: not os.listdir(memory), "the file to be written")
    header, *lines = map(json.loads, path.read_text().splitlines())
    assert (header["format"], lines, later.load()) == (1, [LINE], [ROW])


def test_the_copy_in_memory_counts_until_the_disk_is_back(path, memory, monkeypatch):
    monkeypatch.setattr(last_bindings, "RETRY_S", 0.01)
    later = saved(path, {"a": OTHER}, {"a": ROW})
    assert later.load() == [ROW]
    with monkeypatch.context() as patch:
        patch.setattr(os, "geteuid", lambda: 4321)
        assert later.load() == [], "another user's copy is not believed"
    path.parent.mkdir()
    wait(lambda: not os.listdir(memory), "the file to be written")
    assert later.load() == [ROW]


def test_the_file_is_not_believed_after_a_reboot(path):
    path.parent.mkdir()
    path.write_text(f'{{"format": 1, "boot": "earlier"}}\n{json.dumps(LINE)}')
    assert LastBindings(path).load() == []
