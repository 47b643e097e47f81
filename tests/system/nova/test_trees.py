"""The store against real Nova, path by path, over Nova's signed protocol."""

import hashlib
import hmac
import http.client
import json
import re
from pathlib import Path

import pytest

from tests.drive_image import unpack
from tests.sandbox.nova import SECRET
from tests.system.nova.conftest import NOVA_PORT, STORE_PORT
from tests.system.nova.instances import BARE, FULL, WINDOWS

pytestmark = pytest.mark.usefixtures("nova", "store")
INSTANCES = pytest.mark.parametrize("instance", [FULL, BARE], ids=["full", "bare"])

# The values that differ on purpose, each with the shape that it has on both sides.
DELIBERATE = {
    "instance-id": "i-[0-9a-f]{8}",
    "reservation-id": "r-[0-9a-z]{8}",
    "ami-id": "ami-[0-9a-f]{8}",
    "instance-type": ".+",
    "network_id": "[0-9a-f-]{36}",
}
SHAPES = DELIBERATE | {"random_seed": "[A-Za-z0-9+/]{683}="}


def ask(port, instance, path, method="GET", body=None, **changes):
    signature = hmac.new(SECRET.encode(), instance["id"].encode(), hashlib.sha256).hexdigest()
    headers = {
        "X-Instance-ID": instance["id"],
        "X-Tenant-ID": instance["project"],
        "X-Instance-ID-Signature": signature,
        "X-Forwarded-For": instance["nics"][0]["addresses"][0].partition("/")[0],
        **changes,
    }
    client = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    try:
        client.request(method, path, body, {name: text for name, text in headers.items() if text})
        reply = client.getresponse()
        return reply.status, reply.getheader("Content-Type"), reply.read()
    finally:
        client.close()


def masked(name, value):
    """Return `value` without what differs on purpose, and with JSON parsed."""
    if isinstance(value, bytes) and name.endswith(".json"):
        value = json.loads(value)
    if isinstance(value, dict):
        return {
            key: masked(key, each)
            for key, each in value.items()
            # Nova's null degrades cloud-init's status, so the store leaves it out.
            if key != "dns_nameservers" and (key, each) != ("mtu", None)
        }
    if name == "routes":  # Neutron's subnets have that route, and these have not
        return [route for route in value if route["network"] != "169.254.169.254"]
    if name == "devices":  # Nova's drivers record only those with a tag
        return [device for device in value if "tags" in device]
    if isinstance(value, list):
        return [masked(name, each) for each in value]
    if name in SHAPES:
        assert re.fullmatch(SHAPES[name], value.decode() if isinstance(value, bytes) else value)
        return "differs on purpose"
    return value


def page(port, instance, path, *request, **changes):
    status, content_type, body = ask(port, instance, path, *request, **changes)
    if status != 200:
        return status
    return content_type, masked(Path(path.partition("?")[0]).name, body)


def crawl(port, instance):
    """Return every page that the listings lead to, by path."""
    pages, pending = {}, ["/", "/openstack/"]
    while pending:
        path = pending.pop()
        pages[path] = page(port, instance, path)
        if path.endswith("/"):
            for line in pages[path][1].decode().split("\n"):
                is_directory = path in ("/", "/openstack/") or "=" in line
                pending.append(path + line.partition("=")[0] + "/" * is_directory)
    return pages


@INSTANCES
def test_every_listed_path_has_novas_status_type_and_value(instance):
    theirs, ours = crawl(NOVA_PORT, instance), crawl(STORE_PORT, instance)
    assert len(theirs) > 200
    assert ours == theirs


@INSTANCES
def test_unlisted_paths_and_odd_spellings_are_answered_alike(instance):
    paths = """
        /openstack //openstack// /openstack/latest /openstack//latest///meta_data.json
        /openstack/latest/meta_data.json/ /openstack/latest/meta_data.json?x=1
        /openstack/latest/meta_data.json/x /openstack/latest/meta%5Fdata.json /OpenStack
        /openstack/./latest/../latest/user_data /openstack/latest/user_data /openstack/latest/nope
        /openstack/2012-08-10/password /openstack/2012-08-10/vendor_data.json
        /openstack/2012-08-10/network_data.json /openstack/2016-06-30/vendor_data2.json
        /openstack/2099-01-01 /openstack/2099-01-01/meta_data.json /openstack/content
        /openstack/content/0000 /openstack/content/0000/x /openstack/latest/password/
        /ec2 /ec2/ /ec2/latest/meta-data/hostname // /latest /latest/meta-data /latest//meta-data//
        /latest/meta-data/hostname/ /latest/meta-data/hostname/x /latest/meta-data/nope
        /latest/user-data /latest/user-data/ /latest/meta-data/public-keys
        /latest/meta-data/public-keys/0 /latest/meta-data/public-keys/1
        /latest/meta-data/public-keys/0/_name /latest/meta-data/security-groups/nope
        /latest/meta-data/kernel-id /latest/meta-data/product-codes /1.0/meta-data/placement
        /latest/dynamic/instance-identity/document /latest/api/token /2016-09-02/meta-data/
        /2021-03-23/meta-data/instance-id /../latest/meta-data/hostname /%C3%A9"""
    theirs = {path: page(NOVA_PORT, instance, path) for path in paths.split()}
    ours = {path: page(STORE_PORT, instance, path) for path in paths.split()}
    assert ours == {path: 404 if found == 500 else found for path, found in theirs.items()}


@pytest.mark.parametrize(
    ("method", "path"),
    [
        ("HEAD", "/latest/meta-data/hostname"),
        ("POST", "/latest/meta-data/hostname"),
        ("PUT", "/latest/api/token"),
        ("PUT", "/openstack/latest/password"),
        ("DELETE", "/openstack/latest/password"),
        ("HEAD", "/openstack/latest/password"),
    ],
)
def test_other_methods_are_answered_alike(method, path):
    assert page(STORE_PORT, FULL, path, method) == page(NOVA_PORT, FULL, path, method)


@pytest.mark.parametrize("path", ["/", "/openstack"])
@pytest.mark.parametrize(
    "changes",
    [
        {"X-Instance-ID": ""},
        {"X-Tenant-ID": ""},
        {"X-Instance-ID-Signature": ""},
        {"X-Instance-ID-Signature": "0" * 64},
        {"X-Tenant-ID": "another"},
        {"X-Forwarded-For": ""},
    ],
    ids=str,
)
def test_a_wrong_header_is_answered_alike(path, changes):
    assert page(STORE_PORT, FULL, path, **changes) == page(NOVA_PORT, FULL, path, **changes)


def test_an_unknown_instance_is_not_found():
    unknown = FULL | {"id": "99999999-9999-4999-8999-999999999999"}
    assert [page(port, unknown, "/openstack") for port in (NOVA_PORT, STORE_PORT)] == [404, 404]


@pytest.mark.parametrize("port", [NOVA_PORT, STORE_PORT], ids=["nova", "store"])
def test_a_password_is_posted_once(port):
    path = "/openstack/latest/password"
    statuses = [
        ask(port, WINDOWS, path, "POST", body)[0] for body in (b"x" * 1021, b"x" * 1020, b"second")
    ]
    assert statuses == [400, 200, 409]
    assert ask(port, WINDOWS, path)[2] == b"x" * 1020


@INSTANCES
def test_a_config_drive_has_novas_files(nova, agent, tmp_path, instance):
    agent.host.run(agent.tool_argv("config-drive", instance["id"], tmp_path / "drive"))
    ours, theirs = (
        {path: masked(Path(path).name, body) for path, body in unpack(image, root).items()}
        for image, root in [
            (tmp_path / "drive", tmp_path / "ours"),
            (nova / f"{instance['id']}.iso", tmp_path / "theirs"),
        ]
    )
    assert ours == theirs


def test_the_manual_lists_each_deliberate_difference():
    manual = "".join(path.read_text() for path in (Path(__file__).parents[3] / "docs").glob("*.md"))
    assert [name for name in DELIBERATE if f"`{name}`" not in manual] == []
