import dataclasses
import threading

import pytest

from ovn_metadata.model import Guard
from ovn_metadata.store.directory import instances, reading
from ovn_metadata.store.directory.instances import InstanceDirectory
from ovn_metadata.store.instance import Disk, Domain, Macvtap, Nic
from ovn_metadata.system import files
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
        each.close()


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    monkeypatch.setattr(instances, "CATCH_UP_S", 60)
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
    assert directory.latest("a").project == "p19"
    assert "last good content" in directory.problems()[0]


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
    assert directory.latest("a") is None
    assert cause in directory.why_pending(("id", "a"))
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
    assert directory.latest(ID) is directory.by_tap("vnet0") is None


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
    text = f"id: {ID}\nnics: [{{mac: {MAC}, macvtap: {{}}}}, {{mac: {nics[1].mac}, port: {PORT}}}]"
    directory = store({"old": f"{text}\nmeta: {{a: secret}}"}, [Domain(OTHER_ID, "new", nics=nics)])
    for instance in [directory.by_mac(MAC), directory.by_port(PORT)]:
        assert (instance.id, instance.meta) == (OTHER_ID, {})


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
    assert directory.latest(ID).domain == "web1"


def test_a_guest_is_in_doubt_while_files_are_unread_and_then_sources_are_told(
    store, folder, monkeypatch
):
    directory, begun, next_stage = store({}, [WEB1]), threading.Event(), threading.Event()
    doubts = []
    directory.subscribe(lambda _: doubts.append(directory.why_pending(("port", "stranger"))))
    assert directory.why_pending(("port", "stranger")) == ""
    monkeypatch.setattr(
        instances, "take", lambda *what: (begun.set(), next_stage.wait(60), reading.take(*what))[-1]
    )
    monkeypatch.setattr(instances, "WAIT_TIMEOUT_S", 0.01)
    files.replace(folder / "a.yaml", b"id: a")
    assert begun.wait(60)
    assert not directory.catch_up(0.01)
    assert directory.latest("a") is directory.latest(ID) is None
    assert "have been read yet" in directory.why_pending(("id", "a"))
    next_stage.set()
    assert directory.catch_up(60)
    assert directory.get("a")
    assert (bool(doubts[0]), doubts[-1]) == (True, "")


def test_the_last_of_many_new_files_is_found_at_once(store, folder):
    directory = store({})
    for number in range(500):
        (folder / f"{number}.yaml").write_text(f"id: i{number}")
    assert directory.latest("i499")
    assert directory.latest("i500") is None
