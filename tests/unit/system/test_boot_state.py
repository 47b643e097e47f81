import pytest

from ovn_metadata.sandbox.machine import wait
from ovn_metadata.system import boot_state, conditions
from ovn_metadata.system.boot_state import BootState


@pytest.fixture
def path(tmp_path, monkeypatch):
    for name in ("memory", "disk"):
        (tmp_path / name).mkdir()
    (tmp_path / "boot").write_text("first\n")
    monkeypatch.setattr(boot_state, "MEMORY", tmp_path / "memory")
    monkeypatch.setattr(boot_state, "BOOT_ID", tmp_path / "boot")
    monkeypatch.setattr(boot_state, "RETRY_S", 0.01)
    return tmp_path / "disk" / "state"


def load(path, format=1):
    return BootState(path, format).load(lambda fields, lines: (fields["n"], lines))


def wait_until_written(path):
    wait(lambda: path.exists() and not any(boot_state.MEMORY.iterdir()), "the file")


def test_state_outlives_the_process_but_not_a_reboot_or_its_format(path):
    BootState(path).save([b"a", b"b"], n=1)
    assert load(path) == (1, [b"a", b"b"])
    wait_until_written(path)
    assert (load(path), load(path, format=2)) == ((1, [b"a", b"b"]), None)
    boot_state.BOOT_ID.write_text("second\n")
    assert load(path) is None


def test_a_disk_that_cannot_be_written_loses_nothing(path):
    path.parent.rmdir()
    BootState(path).save(n=2)
    wait(lambda: "state_directory" in conditions.kinds(), "the condition")
    assert load(path) == (2, [])
    path.parent.mkdir()
    wait_until_written(path)
    assert (load(path), "state_directory" in conditions.kinds()) == ((2, []), False)


@pytest.mark.parametrize("content", [b"", b"[]", b"{}", b'{"n": 1', b"\xff"])
def test_a_damaged_file_counts_as_none(path, content):
    path.write_bytes(content)
    assert load(path) is None
