import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ovn_metadata.guest_table import Certainty, Entry, Guest, Key, Owner, Reader, Writer
from ovn_metadata.model import Port

KEY, OWNER = Key("net", "10.0.0.5"), Owner("namespace", "net")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "guests.jsonl"


def test_the_reader_sees_every_table_as_soon_as_it_is_written(path):
    writer, reader = Writer(path), Reader(path)
    for number in range(50):  # the same size, within one tick of the file system's clock
        writer.put(OWNER, {KEY: Entry(Port("p\n", f"vm{number:02}", "é"))})
        writer.flush(Certainty.SETTLED)
        if number % 3 == 0:
            assert reader.look_up(KEY)[0] == Guest("net", "p\n", f"vm{number:02}", "é", "")
    writer.put(OWNER, {})
    writer.flush(Certainty.EXPECTING)
    assert reader.look_up(KEY) == (None, Certainty.EXPECTING)


def test_an_unchanged_table_is_not_written_again_unless_it_was_deleted(path):
    writer = Writer(path)
    writer.flush(Certainty.SETTLED)
    with path.open():
        inode = path.stat().st_ino
        writer.flush(Certainty.SETTLED)
        assert path.stat().st_ino == inode
    path.unlink()
    writer.flush(Certainty.SETTLED)
    assert path.exists()


def test_format_1_is_read(path):
    path.write_text(
        '{"format": 1, "certainty": "settled"}\n'
        '["net", "10.0.0.5", "net", "p", "vm", "project", ""]'
    )
    assert Reader(path).look_up(KEY) == (Guest("net", "p", "vm", "project", ""), Certainty.SETTLED)


@pytest.mark.parametrize(
    "content",
    [
        None,
        "",
        "[]",
        '{"format": 2, "certainty": "settled"}',
        '{"format": 1, "certainty": "settled"}\n["net", "10.0.0.5", "cut',
    ],
)
def test_a_missing_or_damaged_table_knows_nobody(path, content):
    writer, reader = Writer(path), Reader(path)
    writer.put(OWNER, {KEY: Entry(Port("p", "vm", "project"))})
    writer.flush(Certainty.SETTLED)
    assert reader.look_up(KEY)[0]
    path.unlink()
    if content is not None:
        path.write_text(content)
    assert reader.look_up(KEY) == (None, Certainty.STARTING)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(st.dictionaries(st.sampled_from("abcd"), st.sampled_from(["vm", "vm2"]))))
def test_the_reader_follows_any_sequence_of_tables(tmp_path_factory, tables):
    path = tmp_path_factory.mktemp("table") / "guests.jsonl"
    writer, reader = Writer(path), Reader(path)
    for table in tables:
        writer.put(OWNER, {Key("net", ip): Entry(Port("p", vm, "")) for ip, vm in table.items()})
        writer.flush(Certainty.SETTLED)
        assert {key.address: guest.instance for key, guest in reader.guests().items()} == table
