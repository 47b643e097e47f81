import threading
from types import SimpleNamespace

import pytest

from ovn_metadata.datapath.parts import Parts
from ovn_metadata.errors import Error
from ovn_metadata.guest_table import Barrier
from ovn_metadata.store.directory import instances


@pytest.mark.parametrize("has_files", [False, True])
def test_a_disk_that_hangs_keeps_the_agent_from_vouching_only_if_it_had_files(
    tmp_path, monkeypatch, has_files
):
    if has_files:
        (tmp_path / "a.yaml").write_text("id: a")
    parts = Parts(SimpleNamespace(instance_dir=tmp_path, libvirt_uri=""), lambda: None)
    directory, is_back = parts.instances, threading.Event()
    parts.start()
    monkeypatch.setattr(instances, "stamp", lambda _: is_back.wait() and None)
    (tmp_path / "b.yaml").write_text("id: b")
    try:
        parts.catch_up(Barrier.EVENTS)
        assert not has_files
    except Error:
        assert has_files
    finally:
        is_back.set()
        directory.close()
