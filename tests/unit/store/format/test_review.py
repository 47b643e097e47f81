"""Files that are valid, but that a guest would not take as they were meant."""

import base64
import gzip
import json

import pytest

from ovn_metadata.store.format import instance_file, review
from ovn_metadata.store.views import trees
from tests.unit.store.samples import KEY, OTHER_KEY, WEB1

NIC = "nics:\n  mac: 52:54:00:00:00:01\n  "
CERTIFICATE = "-----BEGIN CERTIFICATE-----\nMIIB\nAAAA\n-----END CERTIFICATE-----"
PUTTY = (
    '---- BEGIN SSH2 PUBLIC KEY ----\r\nComment: "a long \\\r\none"\r\n'
    f"{KEY[12:60]}\r\n{KEY[60:]}\r\n---- END SSH2 PUBLIC KEY ----"
)
TALOS = "version: v1alpha1\nmachine:\n  type: worker\n"


def mime(*configs):
    parts = "".join(f"--cut\nContent-Type: text/cloud-config\n\n{each}\n" for each in configs)
    return f'Content-Type: multipart/mixed; boundary="cut"\nMIME-Version: 1.0\n\n{parts}--cut--\n'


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
        (json.dumps(PUTTY), {"key0": KEY}),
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
        (f"{'a' * 62}-bc.org", "a" * 56 + "-363275"),
    ],
)
def test_a_derived_hostname_has_at_most_64_bytes(name, hostname):
    assert parse(f"name: {name}").hostname == hostname


def test_names_with_dots_or_in_another_script_give_distinct_valid_host_names():
    names = ["ubuntu24.04", "ubuntu24.10", "web.prod", "web.test", "почта-1", "склад-1", "1", "2.0"]
    labels = [parse(f"name: {name}").hostname.partition(".")[0] for name in names]
    assert labels[:4] == ["ubuntu24-04", "ubuntu24-10", "web-prod", "web-test"]
    assert len(set(labels)) == len(names)
    assert all(review.is_hostname(label) and not label.isdigit() for label in labels)


@pytest.mark.parametrize(
    ("content", "keys", "warning"),
    [
        (f"{KEY} Jürg\r\n\r\n{OTHER_KEY}".encode("cp1252"), [f"{KEY} J\ufffdrg", OTHER_KEY], ""),
        (f"  # {OTHER_KEY}\n\t{KEY}\n".encode("utf-16"), [KEY], ""),
        (f"ssh-ed25519-cert-v01@openssh.com AAAA me\n{KEY}".encode(), [KEY], ""),
        (f"cert-authority {KEY}".encode(), [f"cert-authority {KEY}"], ""),
        (f"{KEY} a@b {OTHER_KEY}".encode(), [f"{KEY} a@b {OTHER_KEY}"], "several keys on one"),
        (f"{KEY} a@b{OTHER_KEY}".encode(), [f"{KEY} a@b{OTHER_KEY}"], "several keys on one"),
    ],
)
def test_a_key_file_is_read_as_openssh_reads_it(tmp_path, content, keys, warning):
    (tmp_path / "keys").write_bytes(content)
    instance = parse(f"public_keys_file: {tmp_path}/keys")
    assert list(instance.public_keys.values()) == keys
    assert [warning in each for each in instance.layers[0].warnings] == [True] * bool(warning)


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
        (data("#cloud-config\na: b\npassword: hunter2: x"), "line 3 of its cloud-config: not"),
        (data(gzip.compress(b"#cloud-config\na: [", mtime=0)), "not valid YAML"),
        (data("#cloud-config\npassword: *hunter2"), "names no anchor"),
        (data("## template: jinja\n#cloud-init\na: {{ b }}"), "second line must be"),
        (data("## template: jinja\n#cloud-config\na: {{ b }}: c"), "line 3 of its cloud-config"),
        (data(mime("a: b").replace("--cut", "cut")), "has no part"),
        (data(mime("a: b").replace("MIME-Version: 1.0\n", "")), "needs the header"),
        (data(mime("a: b", "- c")), "part 2: its cloud-config is not a mapping"),
        (data(mime("runcmd: [hunter2]", "runcmd: [b]")), "part 2: its 'runcmd' replaces"),
        (data("#cloud-config-archive\n- a"), "part 1: its cloud-config is not"),
        (data(gzip.compress(gzip.compress(b"#!", mtime=0), mtime=0)), "compressed twice"),
        (data(f"#cloud-config\n{TALOS}"), "Talos ignores"),
        ("vendor_data: [a: b]", "wants text"),
        ("vendor_data: ['a: b']", "part 1: no client"),
        (data("#cloud-config\n- a"), "not a mapping"),
        (data("#cloud-config\na: b\n---\nc: d"), "second document"),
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
        ("public_keys: |\n  ---- BEGIN SSH2 PUBLIC KEY ----\n  AAAA", "not a whole public key"),
        ("hostname: web_1", "2: hostname: 'web_1' is not one"),
        (f"hostname: {'a' * 61}.org", "at most 64"),
        ("meta: {dsmode: fast}", "dsmode"),
        (f"{NIC}addresses: 10.0.0.2/24\n  gateway: 10.0.1.1", "5: 10.0.1.1 is outside every"),
        (f"{NIC}vlans:\n  - {{id: 7, gateway: 10.0.0.1}}", "5: VLAN 7 on nic"),
        (f"{NIC}vlans: {{id: 7, mtu: 9000}}", "larger MTU"),
        (f"{NIC}addresses: fd00::2/64\n  mtu: 1200", "at least 1280"),
        (f"{NIC}addresses: 10.0.0.2/24\n  dhcp: true", "uses no DHCP"),
        (f"{NIC}dhcp: no\n  dns: 10.0.0.53", "is unconfigured"),
        ("nics: [&a {mac: 52:54:00:00:00:01, addresses: 10.0.0.2/24}, *a]", "listed twice"),
        ("nics: {mac: 53:54:00:00:00:01}", "multicast"),
        ("disks: {tags: db}", "give it a serial"),
    ],
)
def test_what_a_guest_will_ignore_is_warned_of(text, expected):
    (warning,) = parse(text).layers[0].warnings
    assert warning.startswith("a.yaml:")
    assert expected in warning
    assert "hunter2" not in warning


@pytest.mark.parametrize(
    "text",
    [
        WEB1.partition("beef\n")[2],
        "vendor_data: {city: berlin}",
        "vendor_data: {cloud-init: '#cloud-config', users: ours}",
        data("#cloud-config\r\na: &x {network: 1}\r\nb: *x\r\nc: network"),
        data("#cloud-config\n"),
        data("#cloud-config-archive\n- 'a: b'"),
        data("## template: jinja\n#cloud-config\na: {{ b }}"),
        data("## template: jinja\n#cloud-config\n{% if a %}\na: b\n{% else %}\na: c\n{% endif %}"),
        data("## template: jinja\n#cloud-config\na: b\n{{ more }}"),
        data("## template: jinja\n#!/bin/sh\necho {{ a }}"),
        data(mime("a: b", "c: d")),
        data(gzip.compress(mime("runcmd: [a]", "runcmd: [b]\nmerge_how: x").encode(), mtime=0)),
        data(gzip.compress(b"#ps1\ndir", mtime=0)),
        data(TALOS),
        "vendor_data: ['#!/bin/sh', '#cloud-config']",
        f"{NIC}addresses: 203.0.113.9/32\n  gateway: 198.51.100.1",
        f"{NIC}addresses: fd00::2/64\n  dhcp: true",
        data(gzip.compress(b"#!/bin/sh\n", mtime=0)),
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
