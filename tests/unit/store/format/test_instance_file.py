import base64
import contextlib
import gzip
import json
import os
from pathlib import Path

import jsonschema
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from ovn_metadata.errors import InputError
from ovn_metadata.store.format import document, instance_file
from ovn_metadata.store.instance import Disk, Macvtap, Nic, Route
from tests.unit.store.samples import ID, KEY, PORT, WEB1

MAC = "fa:16:3e:00:00:01"


def parse(text, name="a.yaml"):
    return instance_file.parse(text, name)


def refusal(text, name="a.yaml"):
    with pytest.raises(InputError) as raised:
        parse(text, name)
    assert "\n" not in str(raised.value)
    return str(raised.value)


def test_a_clean_file_is_read():
    instance = parse(WEB1)
    assert (instance.id, instance.name, instance.meta) == (ID, "web1", {"role": "db"})
    assert instance.user_data == "#cloud-config\nmotd: grüß dich\n".encode()
    assert instance.nics[0] == Nic(
        MAC,
        PORT,
        addresses=("10.0.0.11/24",),
        gateway=("10.0.0.1",),
        bus="pci",
        address="0000:00:05.0",
        tags=("frontend",),
    )
    assert instance.nics[1].macvtap == Macvtap("eth0", "bridge", 2)
    assert instance.disks == (Disk("vol-1", "", "scsi", "1:0:2:0", ("oracledb",)),)


@pytest.mark.parametrize(
    ("text", "name", "hostname"),
    [
        ("", ID, ID),
        ("name: Café Server_2", "Café Server_2", "cafe-server-2"),
        ("name: 服务器", "服务器", ID),
        ("hostname: db.example.org", "db", "db.example.org"),
        ("name:\nhostname: ~\nnics:\ndisks: []", ID, ID),
    ],
)
def test_only_the_id_is_needed(text, name, hostname):
    instance = parse(f"id: {ID}\n{text}")
    assert (instance.name, instance.hostname, instance.project) == (name, hostname, "default")


@pytest.mark.parametrize("codec", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("bom", ["", "\ufeff"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_the_encoding_does_not_matter(tmp_path, codec, bom, newline):
    path = tmp_path / "a.yaml"
    path.write_bytes((bom + WEB1.replace("\n", newline)).encode(codec))
    assert instance_file.read(str(path)) == parse(WEB1)


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        (ID, ID.upper()),
        (ID, ID.replace("-", "")),
        (ID, f'"{{{ID}}}"'),
        (PORT, PORT.upper()),
        ("abcd", "ABCD"),
        (MAC, MAC.upper()),
        (MAC, MAC.replace(":", "-")),
        (MAC, "fa16.3e00.0001"),
        (MAC, "fa:16:3e:0:0:1"),
        ('"1:0:2:0"', "1:0:2:0"),
        ('"0000:00:05.0"', "00:05.0"),
        ("[frontend]", "frontend"),
        ("[frontend]", "[frontend, frontend]"),
        ("  - {ser", "  {ser"),
        ("[10.0.0.11/24]", "10.0.0.11/255.255.255.0"),
        ("bus: pci", "bus: PCI"),
        ("    bus: pci\n", ""),
        ("queues: 2", 'queues: "2"'),
        ("# The shop", "---\nformat: 1\n#"),
        ("# The end.", "---"),
        (
            f"{{ops: {KEY} ops@example.org}}",
            f"\n- ops: |\n    {KEY} ops@example.org",
        ),
    ],
)
def test_another_spelling_gives_the_same_instance(clean, typed):
    assert clean in WEB1
    assert parse(WEB1.replace(clean, typed)) == parse(WEB1)


def test_unquoted_values_are_the_text_typed():
    instance = parse(
        "id: 0123\nname: no\nproject: 1e3\nmeta: {on: off, v: 1.10, d: 2024-01-01}\n"
        "nics: {mac: 52:54:00:12:34:56, tags: [yes, 010, null]}\n"
        "disks: {serial: 0123, bus: ide, address: 1:0}"
    )
    assert (instance.id, instance.name, instance.project) == ("0123", "no", "1e3")
    assert instance.meta == {"on": "off", "v": "1.10", "d": "2024-01-01"}
    assert instance.devices == (
        Nic("52:54:00:12:34:56", tags=("yes", "010", "null")),
        Disk("0123", bus="ide", address="1:0"),
    )


def test_ipv6_addresses_need_no_quotes():
    instance = parse(
        f"id: a\nuser_data: |\n  ping ::1 10:00\nnics:\n- mac: {MAC}\n"
        "  dns: [::1, fd00::53]\n  routes: [{to: ::/0, via: FE80::1}]\n"
        "  gateway: 10.0.0.1, fd00::1"
    )
    assert instance.user_data == b"ping ::1 10:00\n"
    assert instance.nics[0] == Nic(
        MAC,
        dns=("::1", "fd00::53"),
        gateway=("10.0.0.1", "fd00::1"),
        routes=(Route("::/0", "fe80::1"),),
    )


def test_vendor_data_keeps_its_types_and_loses_no_text():
    typed = "id: a\nvendor_data: {a: 1, b: true, c: 1.5, d: no, e: 0123, f: 1.10, g: ~, h: '1'}"
    assert parse(typed).vendor_data == {
        "a": 1,
        "b": True,
        "c": 1.5,
        "d": "no",
        "e": "0123",
        "f": "1.10",
        "g": None,
        "h": "1",
    }


@pytest.mark.parametrize(
    ("typed", "macvtap"),
    [
        ("{}", Macvtap()),
        ("true", Macvtap()),
        ("no", None),
        ("bond0.7", Macvtap("bond0.7")),
        ("{vhost: yes, mode: VEPA}", Macvtap(mode="vepa", vhost=True)),
    ],
)
def test_macvtap_has_short_forms(typed, macvtap):
    assert parse(f"id: a\nnics:\n  mac: {MAC}\n  macvtap: {typed}").nics[0].macvtap == macvtap


def test_anchors_and_merges_are_followed():
    instance = parse(f"id: a\nnics:\n- &n {{mac: {MAC}, mtu: 1400}}\n- {{mtu: 9000, <<: *n}}")
    assert instance.nics == (Nic(MAC, mtu=1400), Nic(MAC, mtu=9000))


def test_json_may_have_comments_tabs_and_any_escape():
    text = (
        '// mine\n\t{"id":"a", /* "x\n */ "name": "\\ud83d\\ude00 \\/ \u2028 // it\'s",\n'
        '\t"vendor_data": [1.10, "\x7f"], # yes\n}'
    )
    instance = parse(text, "a.json")
    assert (instance.name, instance.vendor_data) == ("😀 / \u2028 // it's", [1.1, "\x7f"])
    assert parse(json.dumps(yaml.safe_load(WEB1)), "a.json") == parse(WEB1)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("hostnme: x", "2: unknown key 'hostnme' in the instance; did you mean 'hostname'?"),
        ("User-Data: x", "did you mean 'user_data'?"),
        ("instance_id: x", "did you mean 'id'?"),
        ("disks:\n- serial: a\n  tag: b", "4: unknown key 'tag' in disks; did you mean 'tags'?"),
        ("name: a\nmeta: {}\nname: b", "4: key 'name' is repeated (first on line 2)"),
        ("nics:\n- port: p", "3: nics: 'mac' is missing"),
        ("nics:\n- mac: fa:16:3e", "3: mac: 'fa:16:3e' is not a MAC address"),
        (f"nics:\n- mac: {MAC}\n  address: 10.0.0.1", "4: address: '10.0.0.1' needs a bus"),
        (f"nics:\n- mac: {MAC}\n  mtu: 10", "4: mtu: '10' is not a whole number from 68"),
        (
            f"nics:\n- {{mac: {MAC}, port: p}}\n- {{mac: {MAC}, port: p}}",
            "4: two NICs have the port",
        ),
        ("disks: {bus: ide, address: 2:0}", "not an address on ide, such as 0:1"),
        (
            "disks:\n- {serial: a, tags: t}\n- {serial: b, tags: t}",
            "4: tag 't' is already on disk a",
        ),
        (
            "disks:\n- {serial: a, tags: t}\n- {serial: a, tags: t}",
            "4: tag 't' is already on disk a",
        ),
        ("user_data:\n  #cloud-config\n  users: []", "2: user_data: expected text; write"),
        ("user_data: x\nuser_data_file: y", "3: user_data and user_data_file exclude each other"),
        ("user_data_file: nowhere", "2: user_data_file: nowhere: No such file"),
        ("user_data_file: /dev/zero", "not a regular file"),
        ("public_keys: '-----BEGIN OPENSSH PRIVATE KEY-----'", "is not a public key"),
        ("public_keys: |\n  PuTTY-User-Key-File-3: ssh-rsa\n  x", "is not a public key"),
        (
            f"nics:\n- {{mac: {MAC}, name: a}}\n- {{mac: {MAC}, name: a}}",
            "4: two NICs have the name",
        ),
        (f"nics: {{mac: {MAC}, name: {'a' * 16}}}", "up to 15 letters"),
        (f"nics: {{mac: {MAC}, search: 'a\"b'}}", "is not a DNS domain"),
        ("nics: {mtu: 1400}", "2: nics: 'mac' is missing"),
        ("vendor_data: x\nvendor_data_file: y", "3: vendor_data and vendor_data_file exclude"),
        ('project: "a\\r\\nX-Evil: 1"', "is not one line of ASCII"),
        ("colour: red\nformat: 2", "3: format: '2' is not known to this release"),
        ("meta:\n\ta: b", "indent with spaces, not tabs"),
        ("name:\u00a0b\nmeta: {}", "line 2 has a no-break or other special space"),
        ("name: @home", "'@'; remove it, or put quotes"),
        ("name: 'open\n", "not valid YAML"),
        ("name: \0", "2: holds the control character"),
        ("name: !important", "a YAML tag; quote it"),
        ("meta: &m {a: *m}", "an alias names no anchor"),
        ("---\nid: b", "3: starts a second document"),
    ],
)
def test_a_mistake_gets_its_file_line_and_cause(text, expected):
    message = refusal(f"id: a\n{text}")
    assert message.startswith("a.yaml:")
    assert expected in message


@pytest.mark.parametrize(
    "text",
    ["", "# soon", "- a", "name: a", "id: ../x", f"id: {ID[:-3]}", f"id: {ID[:15]}", "id: [a]"],
)
def test_a_file_without_a_usable_id_is_refused(text):
    assert refusal(text).startswith("a.yaml:1: ")


def test_a_syntax_error_does_not_quote_the_secret_on_its_line():
    assert "hunter2" not in refusal("id: a\nuser_data: password: hunter2")


def test_limits_hold_on_both_sides(tmp_path):
    def nested(depth):
        return f"id: a\nvendor_data: {'[' * depth}{']' * depth}"

    assert parse(nested(document.MAX_DEPTH - 1))
    assert "nested deeper" in refusal(nested(document.MAX_DEPTH))
    assert "nested deeper" in refusal(nested(1_000_000))
    servers = f"id: a\nnics:\n  mac: {MAC}\n  dns: " + "10.0.0.1 " * 1024
    assert len(parse(servers).nics[0].dns) == 1024
    assert "limit of 1024" in refusal(servers + "10.0.0.1")
    path = tmp_path / "a.yaml"
    path.write_text("id: a\n#".ljust(instance_file.MAX_FILE_BYTES))
    assert instance_file.read(str(path))
    os.truncate(path, 2**40)
    with pytest.raises(InputError, match="limit of 4 MiB"):
        instance_file.read(str(path))


@pytest.mark.parametrize(
    ("first", "count", "levels"), [("x", 9, 12), ("x" * 10**5, 100, 1), ("x", 1, 40)]
)
def test_aliases_count_as_what_they_stand_for(first, count, levels):
    lines = [f"- &a{n + 1} [{', '.join([f'*a{n}'] * count)}]" for n in range(levels)]
    assert "limit" in refusal("\n".join([f"id: a\nvendor_data:\n- &a0 {first}", *lines]))


@pytest.mark.parametrize(
    "content", [gzip.compress(b"#!/bin/sh\n", mtime=0), "é\r\n".encode("utf-16"), bytes(range(256))]
)
def test_user_data_is_bytes(tmp_path, content):
    (tmp_path / "data").write_bytes(content)
    assert parse("id: a\nuser_data_file: data", f"{tmp_path}/a.yaml").user_data == content
    assert (
        parse(f"id: a\nuser_data: !!binary {base64.b64encode(content).decode()}").user_data
        == content
    )


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(
    st.integers(0, len(WEB1)),
    st.integers(0, 30),
    st.text("[]{}:,-&*!|>'\"#\n\t a1\\", max_size=4),
    st.booleans(),
)
def test_damage_is_refused_or_read_but_never_a_crash(start, length, noise, as_json):
    text = json.dumps(yaml.safe_load(WEB1), indent=1) if as_json else WEB1
    damaged = text[:start] + noise + text[start + length :]
    with contextlib.suppress(InputError):
        assert parse(damaged, "a.json" if as_json else "a.yml").id


def test_the_published_schema_is_current_and_agrees_with_the_reader():
    schema = json.loads((Path(__file__).parents[4] / "etc/instance.schema.json").read_text())
    assert schema == instance_file.schema(), "run 'ovn-metadata instance schema' to renew it"
    jsonschema.Draft7Validator.check_schema(schema)
    validator = jsonschema.Draft7Validator(schema)
    validator.validate(yaml.safe_load(WEB1))
    validator.validate(yaml.safe_load("id: a\nname: no\nmeta:\ndisks: {serial: 0123, tags: t}"))
    for wrong in [
        "name: a",
        "id: a\nnmae: b",
        "id: a\nnics: [{mtu: 1}]",
        "id: a\ndisks: [{bus: isa}]",
    ]:
        assert not validator.is_valid(yaml.safe_load(wrong))
        assert refusal(wrong)
