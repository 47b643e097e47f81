import base64
import concurrent.futures
import json
import urllib.parse

import pytest
import webob

from ovn_metadata.model import Caller, Guard
from ovn_metadata.proxy.backends.local.backend import LocalBackend
from ovn_metadata.store.directory.instances import InstanceDirectory
from ovn_metadata.store.instance import Instance
from ovn_metadata.store.records import Records
from ovn_metadata.store.views import boot_report, trees
from tests import device_examples
from tests.unit.store.samples import ID, KEY, OTHER_KEY, PORT, WEB1

META_DATA = "/openstack/latest/meta_data.json"
PASSWORD = "/openstack/latest/password"


@pytest.fixture
def store(tmp_path):
    """Returns a client of a new backend with this instance file."""

    def start(text=WEB1):
        (tmp_path / "a.yaml").write_text(text)
        (tmp_path / "passwords").mkdir(exist_ok=True)
        backend = LocalBackend(InstanceDirectory(tmp_path).load().latest, tmp_path)

        def ask(path, method="GET", body=b"", instance=ID, project="", **more):
            request = webob.Request.blank("/", method=method, body=body)
            request.environ["PATH_INFO"] = path
            return backend.answer(request, Caller(instance, project, "10.9.9.9", **more))

        return ask

    return start


def test_every_listed_path_is_served(store):
    ask = store()

    def walk(path):
        listing = ask(path)
        assert listing.status_code == 200, path
        if not path.endswith("/"):
            return 1
        return sum(
            walk(path + (f"{name[0]}/" if "=" in name else name))
            for name in listing.text.split("\n")
        )

    assert sum(walk(f"/{version}/") for version in ask("/").text.split()) == 151
    assert sum(walk(f"/openstack/{version}/") for version in ask("/openstack").text.split()) == 55


@pytest.mark.parametrize(
    "path",
    [
        "/latest/meta-data/hostname/",
        "//latest//meta-data///hostname",
        "/ec2/1.0/meta-data/./hostname",
        "/../latest/meta-data/hostname",
    ],
)
def test_slashes_are_forgiven(store, path):
    assert store()(path).text == "web1.example.org"


@pytest.mark.parametrize(
    "path",
    [
        "/latest/meta-data/hostname/x",
        "/2021-03-23/meta-data",
        "/latest/api/token",
        "/\xff\0",
        "/openstack/content/0000",
        "/openstack/2012-08-10/password",
        "/openstack/password",
        "/openstack/2013-04-04/vendor_data.json",
        f"{PASSWORD}/x",
        "/1.0/meta-data/placement",
    ],
)
def test_other_paths_are_not_found(store, path):
    assert store()(path).status_code == 404


def test_what_a_file_leaves_out_is_unlisted_or_has_a_default(store):
    ask = store(f"id: {ID}")
    assert "user" not in ask("/openstack/latest").text + ask("/latest").text
    assert ask("/latest/user-data").status_code == 404
    assert ask("/openstack/latest/user_data").status_code == 404
    assert ask("/latest/meta-data/public-keys").status_code == 404
    assert ask("/latest/meta-data/local-ipv4").text == "10.9.9.9"
    data = ask(META_DATA).json
    assert len(base64.b64decode(data.pop("random_seed"))) == 512
    assert data == {
        "uuid": ID,
        "name": ID,
        "hostname": ID,
        "launch_index": 0,
        "devices": [],
        "availability_zone": "nova",
        "project_id": "default",
        "dedicated_cpus": [],
    }


def test_every_key_is_in_both_trees(store):
    ask = store(f"id: {ID}\npublic_keys: [ssh-rsa A, ssh-rsa B]")
    assert ask("/latest/meta-data/public-keys").text == "0=key0\n1=key1"
    assert ask("/latest/meta-data/public-keys/1/openssh-key").text == "ssh-rsa B"
    assert ask(META_DATA).json["public_keys"] == {"key0": "ssh-rsa A", "key1": "ssh-rsa B"}


def test_another_instance_or_project_gets_nothing(store, caplog):
    ask = store()
    for caller in [{"instance": "web1"}, {"project": "theirs"}, {"project": "theirs"}]:
        assert ask(META_DATA, **caller).status_code == 404
    assert caplog.text.count("its port is in project 'theirs'") == 1
    assert ask(META_DATA, project="22222222-2222-4222-8222-22222222ABCD").status_code == 200


@pytest.mark.parametrize("line", ["", "project: default"])
def test_the_default_project_is_compared_like_any_other(store, line):
    ask = store(f"id: {ID}\n{line}")
    statuses = [ask(META_DATA, project=each).status_code for each in ["theirs", "default", ""]]
    assert statuses == [404, 200, 200]


@pytest.mark.parametrize(
    ("enforced", "status"),
    [(Guard(2), 503), (Guard(0, True), 503), (Guard(3, True), 503), (Guard(1, True), 200)],
)
def test_a_guest_waits_unless_its_guard_is_enforced(store, enforced, status):
    ask = store(f"id: {ID}\nguard: {{hop_limit: 2, refuse_forwarded: true}}")
    assert ask(META_DATA, guard=enforced).status_code == status


def test_a_repeated_password_gets_200_and_one_after_a_new_plug_replaces_it(store):
    ask = store()
    posts = [(b"a", "1"), (b"a", "1"), (b"b", "1"), (b"b", "2")]
    statuses = [ask(PASSWORD, "POST", body, plug=plug).status_code for body, plug in posts]
    assert (statuses, ask(PASSWORD, plug="2").body) == ([200, 200, 409, 200], b"b")


@pytest.mark.parametrize("name", ["KVM", "XEN", "LXC"])
def test_the_specifications_examples_are_served_in_full(store, name):
    example = getattr(device_examples, name)
    listed = {
        f"{type}s": [
            {key: value for key, value in device.items() if key != "type"}
            for device in example
            if device["type"] == type
        ]
        for type in ["nic", "disk"]
    }
    ask = store(json.dumps({"id": ID, **listed}))
    assert ask("/openstack/2016-06-30/meta_data.json").json["devices"] == [
        {"address": "none", **device} for device in example
    ]


@pytest.mark.parametrize(
    ("version", "added"),
    [("2016-10-06", {}), ("2017-02-22", {"vlan": 0}), ("latest", {"vlan": 0, "vf_trusted": False})],
)
def test_novas_additions_come_with_their_versions(store, version, added):
    ask = store(f"id: {ID}\nnics: {{mac: 02:00:00:00:00:01, vlan: 0}}")
    assert ask(f"/openstack/{version}/meta_data.json").json["devices"] == [
        {"type": "nic", "bus": "none", "address": "none", "mac": "02:00:00:00:00:01", **added}
    ]


def test_network_data_puts_each_route_on_the_subnet_of_its_next_hop(store):
    data = store(f"""
        id: {ID}
        nics:
        - mac: 02:00:00:00:00:01
          port: {PORT}
          mtu: 1442
          addresses: [10.0.0.2/24, 10.1.0.2/16, FD00::2/64]
          gateway: [10.1.0.1, fe80::1]
          routes: {{to: 192.168.0.0/20, via: 10.0.0.9}}
          dns: 10.0.0.53
        - {{mac: 02:00:00:00:00:02, addresses: [10.2.0.2, fd02::2], dns: 10.0.0.53}}
        - {{mac: 02:00:00:00:00:03}}
        """)("/openstack/latest/network_data.json").json
    assert data["links"][0] == {
        "id": "tap0788a5dd-b7",
        "vif_id": PORT,
        "type": "ovs",
        "mtu": 1442,
        "ethernet_mac_address": "02:00:00:00:00:01",
    }
    assert data["services"] == [{"type": "dns", "address": "10.0.0.53"}]
    assert [len(each["services"]) for each in data["networks"][:3]] == [1, 1, 0]
    links = [link["id"] for link in data["links"]]
    assert [
        (
            links.index(each["link"]),
            each["type"],
            each.get("netmask"),
            [tuple(route.values()) for route in each.get("routes", [])],
        )
        for each in data["networks"]
    ] == [
        (
            0,
            "ipv4",
            "255.255.255.0",
            [
                ("192.168.0.0", "255.255.240.0", "10.0.0.9"),
                ("169.254.169.254", "255.255.255.255", "0.0.0.0"),
            ],
        ),
        (0, "ipv4", "255.255.0.0", [("0.0.0.0", "0.0.0.0", "10.1.0.1")]),
        (0, "ipv6", "ffff:ffff:ffff:ffff::", [("::", "::", "fe80::1")]),
        (1, "ipv4_dhcp", None, []),
        (1, "ipv6_dhcp", None, []),
        (2, "ipv4_dhcp", None, []),
    ]


def test_vendor_data_is_in_both_of_its_files(store):
    ask = store(f"id: {ID}\nvendor_data: {{a: 1}}")
    assert ask("/openstack/latest/vendor_data.json").json == {"a": 1}
    second = ask("/openstack/latest/vendor_data2.json")
    assert (second.json, second.headers["Content-Type"]) == ({"static": {"a": 1}}, trees.JSON)


def test_a_password_is_kept_once_and_outlives_the_backend(store, tmp_path):
    ask, password = store(), b"\xff" * 1020
    assert ask(PASSWORD, "PUT").status_code == 400
    assert ask(PASSWORD, "POST", password + b"x").status_code == 400
    assert ask(PASSWORD, "POST").status_code == 200  # as in Nova, an empty one does not count
    assert ask(PASSWORD).body == b""
    assert ask(PASSWORD, "POST", password).status_code == 200
    ask = store()
    assert ask(PASSWORD, "POST", b"other").status_code == 409
    assert ask(PASSWORD).body == password
    assert (tmp_path / f"passwords/{ID}.json").stat().st_mode & 0o777 == 0o644
    assert store("id: other")(PASSWORD, instance="other").body == b""


def test_of_passwords_posted_at_once_one_wins(store):
    ask = store()
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        statuses = list(pool.map(lambda n: ask(PASSWORD, "POST", b"%d" % n).status_code, range(8)))
    assert sorted(statuses) == [200] + [409] * 7
    assert int(ask(PASSWORD).body) == statuses.index(200)


def test_a_password_file_of_another_format_is_not_overwritten(store, tmp_path, caplog):
    ask = store()
    (tmp_path / f"passwords/{ID}.json").write_text('{"format": 2}')
    assert ask(PASSWORD, "POST", b"new").status_code == 500
    assert "not a password file of format 1" in caplog.text


def test_a_boot_report_is_taken_again_if_it_is_the_same_or_follows_a_new_plug(store, tmp_path):
    def form(key):
        return urllib.parse.urlencode({"pub_key_ed25519": key}).encode()

    (tmp_path / "boots").mkdir()
    assert store()(boot_report.PATH, "POST", form(KEY)).status_code == 404
    ask = store(f"id: {ID}\nreport_boot: true")
    assert ask(boot_report.PATH).status_code == 405
    posts = [("junk", "1"), (KEY, "1"), (KEY, "1"), (OTHER_KEY, "1"), (OTHER_KEY, "2")]
    replies = [ask(boot_report.PATH, "POST", form(key), plug=plug) for key, plug in posts]
    assert [each.status_code for each in replies] == [400, 200, 200, 409, 200]
    assert Records(tmp_path).boot(Instance(ID)).host_keys == [OTHER_KEY]
