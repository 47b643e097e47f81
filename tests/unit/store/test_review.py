"""Files that are valid, but that a guest would not take as they were meant."""

import base64
import gzip
import json

import pytest

from ovn_metadata.store.format import instance_file
from ovn_metadata.store.views import trees
from tests.unit.store.samples import KEY, OTHER_KEY, WEB1

NIC = "nics:\n  mac: 52:54:00:00:00:01\n  "
CERTIFICATE = "-----BEGIN CERTIFICATE-----\nMIIB\nAAAA\n-----END CERTIFICATE-----"


def parse(text):
    return instance_file.parse(f"id: a\n{text}", "a.yaml")


def data(content):
    content = content if isinstance(content, bytes) else content.encode()
    return f"user_data: !!binary {base64.b64encode(content).decode()}"


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        (f"|\n  # ops\n  {KEY} a b\n\n   {OTHER_KEY}", {"key0": f"{KEY} a b", "key1": OTHER_KEY}),
        (f'"{KEY}\\r\\n{OTHER_KEY}\\r\\n"', {"key0": KEY, "key1": OTHER_KEY}),
        (f">\n  {KEY} a@b\n  {OTHER_KEY}", {"key0": f"{KEY} a@b", "key1": OTHER_KEY}),
        (f"\n  ops: |\n    {KEY}\n    {OTHER_KEY}", {"ops": KEY, "ops-2": OTHER_KEY}),
        (f"[ops: {KEY}, {OTHER_KEY}]", {"ops": KEY, "key1": OTHER_KEY}),
        (f"[{KEY}, key0: {OTHER_KEY}]", {"key1": KEY, "key0": OTHER_KEY}),
        (f'from="10.0.0.1",no-pty {KEY}', {"key0": f'from="10.0.0.1",no-pty {KEY}'}),
        (json.dumps(CERTIFICATE), {"key0": CERTIFICATE}),
    ],
)
def test_several_keys_in_one_text_are_several_keys(text, keys):
    instance = parse(f"public_keys: {text}")
    assert (instance.public_keys, instance.layers[0].warnings) == (keys, ())


@pytest.mark.parametrize(
    ("name", "hostname"),
    [
        (f"{'a' * 60}.org", f"{'a' * 60}.org"),
        (f"{'a' * 61}.org", "a" * 61),
        (f"{'a' * 62}-bc.org", "a" * 62),
    ],
)
def test_a_derived_hostname_has_at_most_64_bytes(name, hostname):
    assert parse(f"name: {name}").hostname == hostname


def test_without_nics_there_is_no_network_data():
    assert "network_data.json" not in trees.openstack_files(parse(""), "latest")
    assert not trees.look_up(parse(""), ["openstack", "latest", "network_data.json"])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("vendor_data:\n  #cloud-config\n  anything: 1", "2: vendor_data: cloud-init wants text"),
        ("vendor_data: {timezone: UTC}", "2: vendor_data: cloud-init wants text"),
        ("vendor_data: {cloud-init: {a: b}}", "write 'cloud-init: |'"),
        ("vendor_data: {cloud-init: 'timezone: UTC'}", "no client will recognise it"),
        ("vendor_data: 1", "drops all metadata"),
        ("user_data: #!/bin/sh", "write 'user_data: |'"),
        ("user_data: >\n  #cloud-config\n  password: hunter2", "is all one comment"),
        (data("password: hunter2"), "2: user_data: no client will recognise it"),
        (data("# cloud-config\na: b"), "'#cloud-config' exactly"),
        (data("#cloud-config\na: b\npassword: hunter2: x"), "line 3 of its cloud-config is not"),
        (data(gzip.compress(b"#cloud-config\na: [")), "not valid YAML"),
        (data("#cloud-config\npassword: *hunter2"), "not valid YAML"),
        (data("#cloud-config\n- a"), "not a mapping"),
        (data("#cloud-config\na: b\n---\nc: d"), "second YAML document"),
        (data("#cloud-config\nnetwork: {}"), "has 'network'"),
        (data(b"#cloud-config\na: \xe9"), "not UTF-8"),
        (data("#cloud-config\n".encode("utf-16")), "byte-order mark"),
        (data("\n#!/bin/sh"), "does not start with '#!'"),
        (data(base64.b64encode(b"#cloud-config\n")), "is base64"),
        (data("variant: fcos\nversion: 1.5.0"), "Butane"),
        (data('{"ignition": {"version": "3.4.0"},}'), "not valid JSON"),
        (data('{"passwd": {}}'), "Ignition needs"),
        (f"public_keys:\n- {KEY}\n- {OTHER_KEY[:-4]}", "4: public_keys: this is not a whole"),
        (f"public_keys: ssh-rsa {KEY.split()[1]}", "not a whole public key"),
        (f"public_keys: >\n  {KEY}\n  restrict {OTHER_KEY}", "several keys on one line"),
        (f"public_keys: '# {KEY}'", "only comments"),
        (f"public_keys: {{a=b: {KEY}}}", "breaks the EC2 listing"),
        ("public_keys: ~/.ssh/id_rsa.pub", "public_keys_file"),
        ("public_keys: |\n  PuTTY-User-Key-File-3: ssh-rsa\n  hunter2", "is a private key"),
        ("public_keys: |\n  ---- BEGIN SSH2 PUBLIC KEY ----\n  AAAA", "ssh-keygen -i"),
        ("hostname: web_1", "2: hostname: 'web_1' is not one"),
        (f"hostname: {'a' * 61}.org", "at most 64"),
        ("meta: {dsmode: fast}", "dsmode"),
        (f"{NIC}addresses: 10.0.0.2/24\n  gateway: 10.0.1.1", "5: 10.0.1.1 is outside every"),
        (f"{NIC}vlans:\n  - {{id: 7, gateway: 10.0.0.1}}", "5: VLAN 7 on nic"),
        (f"{NIC}vlans: {{id: 7, mtu: 9000}}", "larger MTU"),
        (f"{NIC}addresses: fd00::2/64\n  mtu: 1200", "at least 1280"),
        (f"{NIC}addresses: 10.0.0.2/24\n  dhcp: true", "uses no DHCP"),
        (f"{NIC}dhcp: no\n  dns: 10.0.0.53", "is unconfigured"),
        ("nics: [mac: 52:54:00:00:00:01, mac: 52:54:00:00:00:01]", "listed twice"),
        ("nics: {mac: 53:54:00:00:00:01}", "multicast"),
        ("disks: {tags: db}", "give it a serial"),
    ],
)
def test_what_a_guest_will_ignore_is_spoken_up_about(text, expected):
    (warning,) = parse(text).layers[0].warnings
    assert warning.startswith("a.yaml:")
    assert expected in warning
    assert "hunter2" not in warning


@pytest.mark.parametrize(
    "text",
    [
        WEB1.partition("beef\n")[2],
        "vendor_data: {site: berlin}",
        "vendor_data: {cloud-init: '#cloud-config', users: ours}",
        data("#cloud-config\r\na: &x {network: 1}\r\nb: *x\r\nc: network"),
        data("#cloud-config\n"),
        data("#cloud-config-archive\n- a"),
        data("## template: jinja\n#cloud-config\na: {{ b }}"),
        data('Content-Type: multipart/mixed; boundary="x"\nMIME-Version: 1.0\n'),
        data(gzip.compress(b"#!/bin/sh\n")),
        data('{"ignition": {"version": "3.4.0"}}'),
        data("#ps1_sysnative\r\ndir"),
        data("<persist>true</persist><powershell>dir</powershell>"),
        f"{NIC}addresses: fd00::2/64\n  gateway: fe80::1",
    ],
    ids=lambda text: text[:40],
)
def test_what_clients_understand_is_not(text):
    assert parse(text).layers[0].warnings == ()


@pytest.mark.parametrize(
    "text, advice",
    [
        (data(gzip.compress(b'{"ignition": {"version": "3.4.0"}}', mtime=0)), "gzipped JSON"),
        (data('{"ignition": {"version": "3.4"}}'), "three parts"),
        (data('{"ignition": {"version": 3}}'), "three parts"),
        (data("REM CMD\r\ndir"), "no client"),
        (data("\n#ps1\ndir"), "no client"),
        (data("#ps1_native\ndir"), "no client"),
        ('vendor_data: "#ps1\\ndir"', "no client"),
        ("""vendor_data: '{"ignition": {"version": "3.4.0"}}'""", "no client"),
    ],
    ids=lambda text: text[:40],
)
def test_what_ignition_or_cloudbase_init_would_not_run_is_warned_of(text, advice):
    assert advice in str(parse(text).layers[0].warnings)
