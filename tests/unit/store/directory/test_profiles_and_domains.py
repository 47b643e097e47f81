import dataclasses
import threading

import pytest

from ovn_metadata.model import Guard
from ovn_metadata.sandbox.machine import wait
from ovn_metadata.store.directory import instances, reading, tracker
from ovn_metadata.store.directory.instances import InstanceDirectory
from ovn_metadata.store.instance import Disk, Domain, Macvtap, Nic
from ovn_metadata.system import files
from tests.unit.store.conftest import stop
from tests.unit.store.samples import ID, KEY, OTHER_KEY, PORT

MAC, OTHER_ID = "52:54:00:00:00:01", ID.replace("beef", "cafe")
WEB1 = Domain(
    ID,
    "web1",
    nics=(Nic(MAC, tap="vnet0", bus="pci", address="0000:01:00.0"),),
    disks=(Disk("vol-1"), Disk(bus="pci", address="0000:02:00.0")),
)


@pytest.fixture
def store(folder):
    """Writes files, by name less `.yaml`, and follows them. `domains` are all that libvirt has."""
    started = []

    def start(texts, domains=None):
        for name, text in texts.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / f"{name}.yaml").write_text(text)
        started.append(directory := InstanceDirectory(folder))
        if domains is not None:
            directory.set_domains({each.id: each for each in domains})
        return directory.watch()

    yield start
    for each in started:
        stop(each)


@pytest.fixture(autouse=True)
def long_waits(monkeypatch):
    monkeypatch.setattr(tracker, "CATCH_UP_S", 60)
    monkeypatch.setattr(instances, "WAIT_TIMEOUT_S", 60)


def test_meta_and_keys_add_up_and_of_the_rest_the_last_wins(store, folder):
    (folder / "team").write_bytes(f"# ours\r\n\r\n{KEY} c\r\n{KEY} a\r\n".encode("utf-16"))
    instance = store(
        {
            "profiles/default": f"public_keys: [{KEY} a, ops: {KEY}]\nmeta: {{a: 1, b: 1}}\n"
            "guard: {hop_limit: 1}\nuser_data: '#!/bin/a'\nreport_boot: yes\nproject: one",
            "profiles/db": f"public_keys: {{ops: {OTHER_KEY}}}\nproject: two\nhosts: h1, h2",
            "profiles/unused": "project: three",
            "a": "domain: web1\nmeta: {c: 3}\npublic_keys_file: team\nuser_data: ''",
        },
        [dataclasses.replace(WEB1, keys="profiles: db\nmeta: {b: 2, c: 2}\nguard: {}")],
    ).get(ID)
    assert instance.public_keys == {"key0": f"{KEY} a", "ops": OTHER_KEY, "key2": f"{KEY} c"}
    assert instance.meta == {"a": "1", "b": "2", "c": "3"}
    assert (instance.project, instance.hosts, instance.report_boot) == ("two", ("h1", "h2"), True)
    assert (instance.guard, instance.user_data) == (Guard(), None)


def test_a_profile_reaches_its_guests_at_their_next_request(store, folder):
    directory = store({"a": "id: a"})
    (folder / "profiles").mkdir()
    for number in range(20):
        files.replace(folder / "profiles/default.yml", b"project: p%d" % number)
        assert directory.latest("a").project == f"p{number}"
    (folder / "profiles/default.yml").write_text("projcet: x")
    assert "default.yml:1: unknown key 'projcet'" in directory.latest("a")


@pytest.mark.parametrize("default", ["meta: {a: 1}", "["])
def test_an_instance_or_its_profile_can_leave_out_the_default_profile(store, default):
    off = "default_profile: false"
    texts = {"a": f"id: a\n{off}", "b": "id: b\nprofiles: bare", "profiles/bare": off}
    directory = store({**texts, "profiles/default": default})
    assert directory.latest("a").meta == directory.latest("b").meta == {}


@pytest.mark.parametrize(
    ("texts", "cause"),
    [
        ({}, "a.yaml:2: there is no profile 'db'"),
        ({"profiles/db": "\nhostname: x"}, "db.yaml:2: hostname: is for one machine"),
        ({"profiles/db": "", "profiles/default": "["}, "default.yaml:1: not valid YAML"),
    ],
)
def test_a_missing_or_broken_profile_refuses_the_instance(store, texts, cause):
    directory = store({"a": "id: a\nprofiles: db", **texts})
    assert cause in directory.latest("a")
    assert [cause in each for each in directory.problems()] == [True]


def test_user_data_that_lies_in_profiles_is_no_profile(store):
    text = "id: a\nuser_data_file: profiles/default.yaml"
    directory = store({"a": text, "profiles/default": "#cloud-config\nusers: []"})
    assert (bool(directory.get("a").user_data), directory.problems()) == (True, [])


def test_a_running_domain_needs_no_file(store):
    directory, seen = store({"profiles/default": f"public_keys: {KEY}"}, []), []
    directory.subscribe(seen.extend)
    directory.set_domains({ID: WEB1})
    instance = directory.latest(ID)
    assert (instance.hostname, instance.devices) == ("web1", (*WEB1.nics, *WEB1.disks))
    assert instance.public_keys == {"key0": KEY}
    assert [directory.by_tap("vnet0")] == directory.with_mac("fe" + MAC[2:]) == seen == [instance]
    directory.set_domains({ID: None})
    assert (directory.latest(ID), directory.by_tap("vnet0")) == ("", None)


@pytest.mark.parametrize("head", ["domain: web1", f"id: {ID}", "id: own"])
def test_a_file_adds_to_the_devices_that_libvirt_has(store, head):
    text = (
        f"{head}\nnics: [{{mac: {MAC}, tags: up}}, {{mac: 52:54:00:00:00:02}}]\n"
        "disks: [{serial: vol-1, tags: db}, {address: '02:00.0', tags: logs}]"
    )
    directory = store({"a": text}, [WEB1])
    (instance,) = directory.instances()
    assert [each.tags for each in instance.devices] == [("up",), ("db",), ("logs",)]
    assert instance is directory.by_tap("vnet0") is directory.get(ID) is directory.get(instance.id)
    assert "a.yaml:2: nic 52:54:00:00:00:02 is left out" in directory.warnings()[0]


def test_a_file_that_names_a_domain_outlives_a_rebuild(store):
    directory = store({"a": "domain: web1\nproject: shop"}, [WEB1])
    directory.set_domains({ID: None})
    assert directory.instances() == directory.problems() == []
    directory.set_domains({OTHER_ID: dataclasses.replace(WEB1, id=OTHER_ID)})
    assert directory.get(OTHER_ID).project == "shop"


def test_without_libvirt_a_file_that_names_a_domain_needs_an_id(store):
    directory = store({"a": "domain: web1", "b": "domain: web2\nid: b"})
    assert [each.name for each in directory.instances()] == ["web2"]
    assert "a.yaml:1: domain: needs [libvirt] uri" in directory.problems()[0]


def test_a_deleted_domains_file_is_not_given_to_one_that_reuses_its_mac_or_port(store):
    nics = (Nic(MAC, macvtap=Macvtap()), Nic("52:54:00:00:00:02", PORT))
    text = f"nics: [{{mac: {MAC}, macvtap: {{}}}}, {{mac: {nics[1].mac}, port: {PORT}}}]"
    text += f"\ndomain_uuid: {ID}\nname: web1\nmeta: {{a: secret}}"
    directory = store({"web1": text}, [Domain(OTHER_ID, "web1", nics=nics)])
    for instance in [directory.by_mac(MAC), directory.by_port(PORT)]:
        assert (instance.id, instance.meta) == (OTHER_ID, {})


def test_a_domain_waits_while_a_file_with_its_mac_has_another_uuid_as_its_id(store, folder):
    directory = store({"old": f"id: {OTHER_ID}\nnics: {{mac: {MAC}}}"}, [WEB1])
    assert f"add 'domain_uuid: {ID}'" in directory.latest(ID)
    assert directory.by_tap("vnet0") is directory.by_domain(ID) is None
    (folder / "old.yaml").unlink()
    assert wait(lambda: directory.by_tap("vnet0"), "the domain").name == "web1"


def test_a_bound_file_follows_a_rename_and_takes_its_mac_from_the_domain(store):
    directory = store({"a": f"domain_uuid: {ID}\nnics: {{addresses: 10.0.0.2/24}}"}, [WEB1])
    directory.set_domains({ID: dataclasses.replace(WEB1, name="renamed")})
    instance = directory.latest(ID)
    assert (instance.domain, instance.nics[0].mac) == ("renamed", MAC)
    assert instance.nics[0].addresses == ("10.0.0.2/24",)


def test_a_clone_does_not_get_its_original_refused(store):
    nics = (Nic(MAC, PORT),)
    directory = store({}, [Domain(ID, "web1", nics=nics), Domain(OTHER_ID, "clone", nics=nics)])
    assert directory.by_port(PORT) is None
    assert (directory.get(ID).name, directory.get(OTHER_ID).name) == ("web1", "clone")


@pytest.mark.parametrize(
    ("keys", "texts", "cause"),
    [
        ("hosts: a", {}, "<metadata> of domain 'web1':1: a domain cannot give 'hosts'"),
        ("user_data_file: /etc/shadow", {}, "cannot give 'user_data_file'"),
        (f"nics: {{mac: {MAC}, tap: t}}", {}, "cannot give a NIC's port, tap or macvtap"),
        ("meta: [", {}, "not valid YAML"),
        ("", {"a": "domian: web1"}, "unknown key 'domian'"),
        ("", {"a": "domain: web1", "b": f"id: {ID}"}, "claim the same"),
    ],
)
def test_a_mistake_harms_its_own_domain_alone(store, keys, texts, cause):
    directory = store(texts, [dataclasses.replace(WEB1, keys=keys), Domain(OTHER_ID, "web2")])
    assert [each.name for each in directory.instances()] == ["web2"]
    assert cause in directory.why_pending(("id", ID))
    assert cause in "".join(directory.problems())


def test_nothing_is_known_until_libvirt_has_answered(folder):
    (folder / "a.yaml").write_text(f"id: {ID}")
    directory = InstanceDirectory(folder)
    directory.ask_libvirt = lambda _: threading.Timer(
        0.1, directory.set_domains, [{ID: WEB1}]
    ).start()
    assert directory.load().get(ID) is None
    assert "libvirt has not answered" in directory.why_pending(("id", ID))
    assert directory.watch().latest(ID).domain == "web1"
    stop(directory)


def test_a_guest_is_pending_while_files_are_unread_and_then_sources_are_told(
    store, folder, monkeypatch
):
    directory, begun, resume = store({}, [WEB1]), threading.Event(), threading.Event()
    told, skim = threading.Event(), reading.skim
    directory.subscribe(lambda _: directory.why_pending(("port", "stranger")) or told.set())
    monkeypatch.setattr(reading, "skim", lambda at: (begun.set(), resume.wait(60), skim(at))[-1])
    monkeypatch.setattr(tracker, "CATCH_UP_S", 0.01)
    monkeypatch.setattr(instances, "WAIT_TIMEOUT_S", 0.01)
    files.replace(folder / "a.yaml", b"id: a")
    assert begun.wait(60)
    told.clear()
    causes = {directory.latest("a"), directory.latest(ID), directory.why_pending(("port", "x"))}
    resume.set()
    assert causes == {f"not all files in {folder} have been read yet"}
    assert told.wait(60)


def test_the_last_of_many_new_files_is_found_at_once(store, folder):
    directory = store({})
    for number in range(500):
        (folder / f"{number}.yaml").write_text(f"id: i{number}")
    assert directory.latest("i499").id == "i499"
    assert directory.latest("i500") == ""
