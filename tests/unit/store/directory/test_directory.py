import os
import shutil
import threading

import pytest

from ovn_metadata.errors import InputError
from ovn_metadata.model import Guard
from ovn_metadata.sandbox.machine import wait
from ovn_metadata.store.directory import instances, reading, tracker, watches
from ovn_metadata.store.directory.instances import InstanceDirectory
from ovn_metadata.store.format import instance_file
from ovn_metadata.system import files
from tests.unit.store.conftest import stop
from tests.unit.store.samples import ID, KEY, OTHER_KEY, PORT, WEB1


@pytest.fixture(params=["inotify"])
def watch(request, monkeypatch):
    """Follows a directory. The slow sweep is off, so that it cannot cover for a missed event."""

    def refuse():
        raise OSError("too many open files")

    monkeypatch.setattr(tracker, "SWEEP_S", 3600)
    if request.param == "polling":
        monkeypatch.setattr(watches, "INotify", refuse)
        monkeypatch.setattr(tracker, "POLL_S", 0.05)
    started = []

    def start(path, on_change=None):
        started.append(InstanceDirectory(path).watch())
        if on_change:
            started[-1].subscribe(lambda changed: changed and on_change())
        return started[-1]

    yield start
    for each in started:
        stop(each)


both_ways = pytest.mark.parametrize("watch", ["inotify", "polling"], indirect=True)


def write(path, name, id="a", more=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"id: {id}\nname: {name}\n{more}")


def wait_for_name(store, name, id="a"):
    wait(lambda: getattr(store.get(id), "name", None) == name, f"the name {name}")


def test_instances_are_found_by_id_name_port_and_macvtap_mac(folder):
    (folder / "any name.YML").write_text(WEB1)
    store = InstanceDirectory(folder).load()
    (instance,) = store.instances()
    assert (
        store.get(ID.upper())
        is store.by_port(PORT.upper())
        is store.find("web1")
        is store.find(ID)
        is store.by_mac("fa:16:3e:00:00:02")
        is instance
    )
    assert store.by_mac("fa:16:3e:00:00:01") is store.get("web1") is store.by_port("") is None


def test_backups_and_user_data_in_the_folder_are_no_instances(folder):
    for name in [
        "a.yaml",
        "a.yaml~",
        ".a.yaml.swp",
        "#a.yaml#",
        "._a.yaml",
        "a.yaml.bak",
        "a.yaml.dpkg-old",
        "~$a.yaml",
    ]:
        write(folder / name, "one", more="user_data_file: ./cloud.yaml")
    (folder / ".#a.yaml").symlink_to("me@host.123")
    (folder / "cloud.yaml").write_text("#cloud-config\npackages: []")
    store = InstanceDirectory(folder).load()
    assert (len(store.instances()), store.problems()) == (1, [])


def test_what_is_no_file_is_reported_and_not_waited_for(folder):
    os.mkfifo(folder / "pipe.yaml")
    (folder / "dir.yaml").mkdir()
    (folder / "loop.yaml").symlink_to("loop.yaml")
    (folder / "latin.yaml").write_bytes(b"id: b\nname: caf\xe9\n")
    write(folder / "a.yaml", "one")
    store = InstanceDirectory(folder).load()
    assert store.get("a")
    assert len(store.problems()) == 4
    assert f"{folder}/latin.yaml:2: not UTF-8 text; save the file as UTF-8" in store.problems()


def test_a_name_that_two_instances_have_needs_the_id(folder):
    write(folder / "a.yaml", "wéb")
    write(folder / "b.yaml", "we\u0301b", "b")
    with pytest.raises(InputError, match=r"a\.yaml and .*b\.yaml have the same name"):
        InstanceDirectory(folder).load().find("wéb")


@both_ways
def test_files_are_followed_as_they_come_change_and_go(watch, folder):
    changed = threading.Event()
    store = watch(folder, changed.set)
    for name in ["one", "other"]:
        write(folder / "a.yaml", name)
        wait_for_name(store, name)
    (folder / "a.yaml").unlink()
    wait_for_name(store, None)
    assert changed.wait(30)


@both_ways
def test_a_broken_file_is_withdrawn_and_its_guest_is_told_to_wait(watch, folder, caplog):
    write(folder / "x.yaml", "one")
    write(folder / "b.yaml", "other", "b")
    store = watch(folder)
    files.replace(folder / "x.yaml", b"\n\n[")  # nothing says any longer whom it is for
    assert "x.yaml:3: not valid YAML" in store.latest("a")
    assert (store.get("a"), store.latest("b").name, store.latest("c")) == (None, "other", "")
    wait(lambda: "x.yaml:3: not valid YAML" in caplog.text, "the log")
    with pytest.raises(InputError, match=r"x\.yaml:3"):
        store.find("one")
    write(folder / "x.yaml", "three")
    wait_for_name(store, "three")
    assert store.problems() == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "nics",
    [
        "nics: [{mac: '52:54:00:00:0A:01', port: p1}]",
        "nics: {port: p1, mac: 52-54-00-00-0a-01}",
        "nics:\r\n- mac: 52:54:0:0:a:1  # first\r\n  port: p1\r\n",
        '"nics": [{"mac": "52:54:00:00:0a:01", "port": "p1"}]',
    ],
)
def test_a_file_that_is_broken_at_the_start_holds_up_the_guests_it_names(folder, nics, encoding):
    (folder / "x.yaml").write_text(f"id: {ID.upper()}\nhostnme: x\n{nics}", encoding)
    store = InstanceDirectory(folder).load()
    for claim in [("id", ID), ("port", "p1"), ("mac", "fe:54:00:00:0a:01")]:
        assert "x.yaml:2: unknown key" in store.why_pending(claim)
    assert store.why_pending(("mac", "fe:54:00:00:0a:02")) == ""


@pytest.mark.parametrize("key", ["user_data_file", "vendor_data_file", "public_keys_file"])
def test_a_named_file_is_read_once_for_all_and_withdrawn_when_missing(
    watch, folder, monkeypatch, key
):
    read, paths = instance_file.read_named, []
    monkeypatch.setattr(instance_file, "read_named", lambda *at: paths.append(at) or read(*at))
    (folder / "shared").write_text(KEY)
    for number in range(30):
        write(folder / f"{number}.yaml", "one", f"i{number}", f"{key}: shared")
    store = watch(folder)
    before = store.get("i29")
    files.replace(folder / "shared", OTHER_KEY.encode())
    assert before != store.latest("i29") != ""
    wait(lambda: not store._backlog, "all instances")
    assert (len(paths), len(store.instances())) == (2, 30)
    (folder / "shared").unlink()
    assert f"29.yaml:3: {key}: {folder}/shared: No such file" in store.latest("i29")


def test_a_guest_waits_for_no_file_but_its_own_and_its_rivals(folder, monkeypatch):
    nic = "nics: [{{mac: 'fa:16:3e:00:{:02x}:{:02x}', port: port-{}x}}]".format
    for number in range(300):
        write(folder / f"{number}.yaml", "other", f"i{number}", nic(1, number % 256, number))
    write(folder / "a.yaml", "one", ID, nic(0, 1, "one"))
    write(folder / "b.yaml", "two", "twin")
    write(folder / "c.yaml", "three", "twin")
    monkeypatch.setattr(tracker, "BATCH_S", 0)
    monkeypatch.setattr(tracker, "PAUSE_S", 3600)
    store = InstanceDirectory(folder)
    store.start()
    assert store.latest(ID).name == "one"
    assert "claim the same id" in store.latest("twin")
    assert store.latest("stranger") == ""
    assert len(store._backlog) > 100
    stop(store)


def test_a_directory_that_hangs_is_named_and_holds_up_no_look_up(watch, folder, monkeypatch):
    write(folder / "a.yaml", "one")
    store, is_back = watch(folder), threading.Event()
    monkeypatch.setattr(tracker, "HUNG_AFTER_S", 0.05)
    monkeypatch.setattr(instances, "WAIT_TIMEOUT_S", 0.2)
    monkeypatch.setattr(reading, "skim", lambda _: is_back.wait(60) and reading.ANYBODY)
    try:
        write(folder / "b.yaml", "two", "b")
        wait(lambda: store.problems() == [f"{folder}/ does not answer"], "the problem")
        assert (store.get("a").name, store.latest("b")) == ("one", f"{folder}/ does not answer")
        assert store.guard_of("of-nova", None, is_new=True) == (Guard(), "")
    finally:
        is_back.set()
    wait_for_name(store, "two", "b")
    assert store.problems() == []


@pytest.mark.parametrize("name", ["a.yaml", "data"])
def test_half_of_a_file_is_not_served_even_if_it_is_valid(watch, folder, name):
    (folder / "data").write_text("old")
    write(folder / "a.yaml", "one", more="user_data_file: data")
    store = watch(folder)
    before = store.get("a")
    with open(folder / name, "w") as file:
        print("id: a", file=file, flush=True)
        write(folder / "b.yaml", "later", "b")
        wait_for_name(store, "later", "b")
        assert store.get("a") == before
        print("name: two", file=file)
    wait(lambda: store.get("a") != before, "the whole file")


@pytest.mark.parametrize("claim", ["", "port: p", "macvtap: {}"])
def test_files_with_one_claim_are_both_refused_until_one_gives_way(watch, folder, claim):
    nic = f"nics:\n- mac: fa:16:3e:00:00:01\n  {claim}"
    write(folder / "a.yaml", "one", more=nic)
    write(folder / "c.yaml", "bystander", "c", "nics: {mac: fa:16:3e:00:00:01}")
    store = watch(folder)
    write(folder / "b.yaml", "two", "b" if claim else "a", nic)
    wait_for_name(store, None)
    (problem,) = store.problems()
    assert f"{folder}/a.yaml and {folder}/b.yaml claim the same" in problem
    assert [each.name for each in store.instances()] == ["bystander"]
    assert store.by_port("p") is store.by_mac("fa:16:3e:00:00:01") is None
    (folder / "b.yaml").unlink()
    wait_for_name(store, "one")


def test_renaming_or_saving_by_way_of_a_backup_leaves_no_gap(watch, folder, monkeypatch):
    monkeypatch.setattr(tracker, "SAVE_GRACE_S", 0.5)
    write(folder / "a.yaml", "one")
    seen = []
    store = watch(folder, lambda: seen.append(store.get("a")))
    (folder / "a.yaml").rename(folder / "b.yaml")
    wait(lambda: seen, "the rename")
    (folder / "b.yaml").rename(folder / "b.yaml~")
    write(folder / "b.yaml", "two")
    wait_for_name(store, "two")
    assert None not in seen


@both_ways
def test_the_directory_may_appear_be_replaced_and_go(watch, tmp_path):
    folder = tmp_path / "deep/er/instances"
    store = watch(folder)
    assert store.problems() == []
    write(folder / "a.yaml", "one")
    wait_for_name(store, "one")
    write(tmp_path / "new/er/instances/b.yaml", "two")
    (tmp_path / "deep").rename(tmp_path / "old")
    (tmp_path / "new").rename(tmp_path / "deep")
    wait_for_name(store, "two")
    write(folder / "b.yaml", "three")
    wait_for_name(store, "three")
    shutil.rmtree(folder)
    wait_for_name(store, None)
    write(folder / "a.yaml", "four")
    wait_for_name(store, "four")


@both_ways
@pytest.mark.parametrize("linked", ["directory", "file"])
def test_links_are_followed_when_switched_and_when_their_target_changes(watch, tmp_path, linked):
    write(tmp_path / "v1/a.yaml", "one")
    write(tmp_path / "v2/a.yaml", "two")
    (tmp_path / "current").symlink_to("v1")
    (tmp_path / "links").mkdir()
    (tmp_path / "links/a.yaml").symlink_to("../current/a.yaml")
    store = watch(tmp_path / ("current" if linked == "directory" else "links"))
    assert store.get("a").name == "one"
    (tmp_path / "next").symlink_to(tmp_path / "v2")
    (tmp_path / "next").replace(tmp_path / "current")
    wait_for_name(store, "two")
    write(tmp_path / "v2/a.yaml", "three")
    wait_for_name(store, "three")


@both_ways
def test_a_user_data_file_is_followed_wherever_it_is(watch, folder, tmp_path):
    write(folder / "a.yaml", "one", more=f"user_data_file: {tmp_path}/later/data")
    store = watch(folder)
    assert "No such file" in store.problems()[0]
    (tmp_path / "later").mkdir()
    for content in [b"first", b"second"]:
        (tmp_path / "later/data").write_bytes(content)
        wait(
            lambda: getattr(store.get("a"), "user_data", None) == content,  # noqa: B023
            "the user data",
        )


def test_latest_sees_a_change_at_once_and_parses_no_unchanged_file(watch, folder, monkeypatch):
    monkeypatch.setattr(tracker, "CATCH_UP_S", 30)
    for number in range(20):
        write(folder / f"{number}.yaml", "other", number)
    store, parse, paths = watch(folder), instance_file.layer, set()
    monkeypatch.setattr(
        instance_file,
        "layer",
        lambda text, path, *more, **named: paths.add(path) or parse(text, path, *more, **named),
    )
    # Not in place: a file that is caught empty is parsed, though that outcome is dropped.
    files.replace(folder / "0.yaml", (folder / "0.yaml").read_bytes())
    for number in range(50):
        files.replace(folder / "a.yaml", f"id: a\nname: n{number}".encode())
        assert store.latest("a").name == f"n{number}"
    assert paths == {f"{folder}/a.yaml"}


def test_changes_are_found_even_if_the_kernels_queue_overflows(watch, folder):
    busy, resume = threading.Event(), threading.Event()
    store = watch(folder, lambda: busy.set() or resume.wait(60))
    write(folder / "a.yaml", "one")
    assert busy.wait(30)
    with open("/proc/sys/fs/inotify/max_queued_events") as file:
        events = int(file.read())
    (folder / "noise").touch()
    for _ in range(events // 4 + 1):
        (folder / "noise").rename(folder / "din")
        (folder / "din").rename(folder / "noise")
    write(folder / "a.yaml", "changed")
    write(folder / "b.yaml", "new", "b")
    resume.set()
    wait_for_name(store, "changed")
    wait_for_name(store, "new", "b")


def test_a_file_that_this_user_cannot_read_says_so(folder, monkeypatch):
    def deny(path, *_):
        raise PermissionError(13, "Permission denied", path)

    write(folder / "a.yaml", "one")
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", deny)
        (problem,) = InstanceDirectory(folder).load().problems()
    assert problem.startswith(f"{folder}/a.yaml: permission denied: user ")
