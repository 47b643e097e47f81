"""`instance create`, `set` and `delete`."""

import gzip
import os
import re
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ovn_metadata.model import is_uuid
from ovn_metadata.store.editing import rendering
from ovn_metadata.store.format import instance_file
from tests.unit.store.samples import ID, KEY, OTHER_KEY, WEB1


def test_create_copies_keys_and_user_data(tool, folder, tmp_path):
    (tmp_path / "keys").write_text(f"# ours\r\n{KEY} a\r\n{OTHER_KEY}\r\n", "utf-16")
    (tmp_path / "data").write_text("#cloud-config\nmotd: grüß\n")
    (folder / "profiles").mkdir()
    (folder / "profiles/db.yaml").write_text("meta: {role: db}")
    made = tool(
        f"instance create no --mac 52-54-00-12-34-56 --profile db --key {tmp_path}/keys",
        *f"--user-data {tmp_path}/data --format json".split(),
    ).json
    assert is_uuid(made["id"]) and (made["result"], made["warnings"]) == ("created", [])
    assert (
        (folder / "no.yaml").read_text().endswith("user_data: |\n  #cloud-config\n  motd: grüß\n")
    )
    shown = tool("instance show no --format json").json
    assert shown["public_keys"] == {"key0": f"{KEY} a", "key1": OTHER_KEY}
    assert shown["nics"][0]["mac"] == "52:54:00:12:34:56"
    assert shown["origins"]["meta.role"] == f"{folder}/profiles/db.yaml:1"
    assert ["meta.role", "db", "profiles/db.yaml:1"] in map(
        str.split, tool("instance show no").out.splitlines()
    )


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.binary(min_size=1) | st.text("a#: .-\t\r\n\x85\u2028\ufeffé", min_size=1).map(str.encode))
def test_any_user_data_is_copied_byte_for_byte(content):
    for each in [content, content * 50, gzip.compress(content)]:
        lines = rendering.entries({"user_data": each, "id": "a"})
        assert instance_file.parse("\n".join(lines), "a.yaml").user_data == each


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("create web1", "the name 'web1' is taken"),
        (f"create other --id {ID.upper()}", "is taken"),
        ("create other --id ../x", "is neither a UUID"),
        ("create other --mac 52:54", "is not a MAC"),
        ("create other --key {}/private", "holds a private key"),
        ("create other --key {}/agent.conf", "not SSH public keys"),
        ("create other --user-data {}/absent", "No such file"),
        ("create other --address 10.0.0.2/24", "give --mac"),
        ("create other --mac 52:54:00:00:00:09 --gateway 10.0.0.1", "needs --address"),
        ("create other --mac 52:54:00:00:00:09 --address 10.0.0.2", "such as 192.0.2.10/24"),
        ("create other --mac 52:54:00:00:00:09 --dns ns1", "'ns1' is not an IP address"),
        ("set web1 hostnme=x", "did you mean 'hostname'"),
        ("set web1 hunter2", "expected KEY=VALUE"),
        ("set web1 meta.a=1 report_boot=maybe", "neither true nor false"),
        ("set web1 name.a=1", "not a mapping"),
        ("set web1 nics.mtu=1", "device attach"),
        ("set web1 id=", "needs an 'id'"),
        ("set web1 user_data_file=x", "exclude each other"),
        ("set web1 name=\udcff", "not UTF-8"),
        ("delete web2", "has the id or name 'web2'"),
    ],
)
def test_a_mistake_changes_nothing(tool, folder, tmp_path, words, cause):
    (folder / "a.yaml").write_text(WEB1)
    (tmp_path / "private").write_text("-----BEGIN OPENSSH PRIVATE KEY-----\nhunter2")
    result = tool(f"instance {words.format(tmp_path)}")
    assert (result.status, os.listdir(folder)) == (2, ["a.yaml"])
    assert cause in result.err and "hunter2" not in result.err
    assert (folder / "a.yaml").read_text() == WEB1


def test_set_takes_literal_text_and_keeps_the_rest_of_the_file(tool, folder):
    (folder / "a.yaml").write_text(WEB1)
    assignments = ["meta.a.b=no: {x} #1", "meta.role=", "report_boot=yes", "guard.hop_limit=1"]
    assignments += ["hosts=h1,h2", "project=", "user_data=#!/bin/sh\n:\n", f"public_keys.b={KEY}"]
    assert tool("instance set web1 --format json", *assignments).json["result"] == "updated"
    assert tool("instance set web1 --format json", *assignments).json["result"] == "unchanged"
    instance = instance_file.read(str(folder / "a.yaml"))
    assert (instance.meta, instance.project) == ({"a.b": "no: {x} #1"}, "default")
    assert (instance.report_boot, instance.guard.hop_limit, instance.hosts) == (
        True,
        1,
        ("h1", "h2"),
    )
    assert (instance.user_data, list(instance.public_keys)) == (b"#!/bin/sh\n:\n", ["ops", "b"])
    assert "# uplink" in (folder / "a.yaml").read_text()


def test_set_names_a_key_among_unnamed_ones(tool, folder):
    (folder / "a.json").write_text(f'{{"id": "a", "public_keys": "{KEY}"}}')
    for value, names in [(OTHER_KEY, ["key0", "b"]), (KEY, ["key0", "b"]), ("", ["key0"])]:
        assert tool("instance set a", f"public_keys.b={value}").status == 0
        assert list(tool("instance show a --format json").json["public_keys"]) == names


def test_delete_takes_the_password_and_boot_report_too(tool, folder, tmp_path):
    (folder / "a.yaml").write_text(WEB1)
    for kind in ["passwords", "boots"]:
        (tmp_path / "ovn-metadata/shared" / kind).mkdir(parents=True)
        for id in [ID, "orphan", "other"]:
            (tmp_path / f"ovn-metadata/shared/{kind}/{id}.json").write_text("{}")
    assert len(tool("instance delete web1 --format json").json["removed"]) == 3
    assert len(tool("instance delete orphan --format json").json["removed"]) == 2
    assert [path.name for path in tmp_path.rglob("*.json")] == ["other.json"] * 2
    assert os.listdir(folder) == []


def test_names_need_not_be_ascii_under_an_ascii_locale(config, folder):
    (folder / "dätä").write_text("#!/bin/sh")
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONIOENCODING": ""}
    script = """import sys; from ovn_metadata.cmd.main import main
for words in sys.argv[2:]: assert not main(["--config-file", sys.argv[1], *words.split()])"""
    commands = ["create wéb", "set wéb user_data_file=dätä", "list", "show wéb", "validate"]
    printed = subprocess.check_output(
        [sys.executable, "-c", script, config, *(f"instance {each}" for each in commands)],
        env=os.environ | locale,
    )
    assert rb"w\xe9b" in printed and b"9 bytes" in printed


def test_create_gives_a_nic_its_addresses(tool):
    words = "--address 10.0.0.2/24 --address 2001:DB8::2/64 --gateway 10.0.0.1 --dns 10.0.0.53"
    assert tool(f"instance create a --mac 52:54:00:00:00:09 {words}").status == 0
    (nic,) = tool("instance show a --format json").json["nics"]
    assert (nic["addresses"], nic["gateway"], nic["dns"]) == (
        ["10.0.0.2/24", "2001:db8::2/64"],
        ["10.0.0.1"],
        ["10.0.0.53"],
    )


COMMENTED = """id: a
hosts:  # who
  - one  # first
  # between
  - two
user_data: |  # secret
  #cloud-config
meta: {
  a: "# no comment",  # why
}
# end
"""


@pytest.mark.parametrize(
    "assignment",
    [
        *(f"hosts={each}" for each in ["one,two,three", "two", "two,one", "x", "one,x,two", ""]),
        *["user_data=x", "user_data=", "meta=", "meta.a=", "meta.a=b"],
    ],
)
def test_set_keeps_every_comment(tool, folder, assignment):
    (folder / "a.yaml").write_text(COMMENTED)
    assert tool("instance set a", assignment).status == 0
    text = (folder / "a.yaml").read_text()
    comments = ["between", "end", "first", "secret", "who", "why"]
    assert sorted(re.findall(r"# (\w+)$", text, re.MULTILINE)) == comments
    assert text.count("#cloud-config") == ("user_data" not in assignment)
    if assignment == "hosts=one,two,three":
        assert text == COMMENTED.replace("two\n", "two\n  - three\n")


@pytest.mark.parametrize(("name", "other"), ["ab", "ba"], ids=["file", "link"])
def test_a_killed_edits_copy_goes_with_the_instance(tool, config, folder, tmp_path, name, other):
    (tmp_path / "real").mkdir()
    (tmp_path / "real/b.yaml").write_text("id: b\nuser_data: hunter2")
    (folder / "b.yaml").symlink_to(tmp_path / "real/b.yaml")
    (folder / "a.yaml").write_text("id: a\nuser_data: hunter2")
    script = """import os, sys; from ovn_metadata.cmd.main import main
os.fsync = lambda _: os._exit(9); main(sys.argv[1:])"""
    words = ["--config-file", config, "instance", "set", name, "meta.a=1"]
    assert subprocess.run([sys.executable, "-c", script, *words]).returncode == 9
    assert len(list(tmp_path.glob("*/.*"))) == 1
    assert tool("instance delete", name).status == 0
    assert (os.listdir(folder), os.listdir(tmp_path / "real")) == ([f"{other}.yaml"], ["b.yaml"])


def can_read(uid, path):
    words = ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups", "cat", path]
    return subprocess.run(words, capture_output=True).returncode == 0


@pytest.mark.skipif(os.geteuid() != 0, reason="it takes root to act as other users")
@pytest.mark.parametrize("agent", [0, 4242])
@pytest.mark.parametrize("directory", [None, (0o755, 0), (0o2755, 65534)])
def test_only_the_agent_can_read_what_was_written(tool, config, agent, directory):
    with tempfile.TemporaryDirectory() as name:  # others cannot enter tmp_path
        folder = Path(name, "instances")
        os.chown(name, agent, agent)
        os.chmod(name, 0o755)
        config.write_text(f"[DEFAULT]\nstate_path = {name}\n")
        if directory:
            folder.mkdir()
            os.chown(folder, 0, directory[1])
            folder.chmod(directory[0])
        assert tool("instance create new").status == tool("profile set p meta.a=b").status == 0
        (folder / "old.yaml").write_text("id: old")
        (folder / "old.yaml").chmod(0o644)
        assert tool("instance set old meta.password=hunter2").status == 0
        for path in [folder / "new.yaml", folder / "old.yaml", folder / "profiles/p.yaml"]:
            assert [can_read(uid, path) for uid in (agent, 4243, 65534)] == [True, False, False]
        assert (folder / "profiles").stat().st_mode & stat.S_ISGID
        assert tool("instance validate --strict").status == 0
        (folder / "old.yaml").chmod(0o600)
        assert ("old.yaml: permission denied" in tool("instance validate").out) == bool(agent)
