"""A boot report's form, and the commands that show what guests have posted."""

import base64
import json
import subprocess
import threading
import urllib.parse

import pytest

from ovn_metadata.config import State
from ovn_metadata.errors import InputError
from ovn_metadata.store import addresses
from ovn_metadata.store.instance import Instance
from ovn_metadata.store.records import Records
from ovn_metadata.store.views import boot_report
from tests.unit.store.samples import KEY, OTHER_KEY

FORM = {"hostname": "*", "pub_key_rsa": "N/A", "pub_key_ed25519": f"{KEY} root@bank\n"}
NAMES, AT, MAC = "web1,a.example.org", "198.51.100.2", "52:54:00:00:00:01"


def encode(form):
    return urllib.parse.urlencode(form).encode() if isinstance(form, dict) else form


@pytest.fixture
def records(folder, tmp_path):
    (folder / "a.yaml").write_text("id: a\nname: web1\nhostname: a.example.org\nreport_boot: true")
    (folder / "b.yaml").write_text("id: b\nname: '*'\nreport_boot: true")
    (folder / "quiet.yaml").write_text("id: quiet")
    state = State(tmp_path / "ovn-metadata")
    state.create()
    return Records(state.shared)


@pytest.fixture
def report(records):
    def post(id="a", address=AT, is_confirmed=False):
        records.post_boot(Instance(id), "1", boot_report.parse(encode(FORM), address, is_confirmed))

    return post


@pytest.mark.parametrize(
    "form",
    [
        {"pub_key_ed25519": f"{KEY}\n* {OTHER_KEY}"},
        {"pub_key_ed25519": f"@cert-authority * {KEY}"},
        {"pub_key_ed25519": KEY[:-4]},
        {"pub_key_rsa": KEY},
        FORM | {"fqdn": "x" * boot_report.MAX_BYTES},
        b'{"hostname": "a"}',
        b"hostname=\xff",
    ],
)
def test_a_bad_report_is_refused(form):
    with pytest.raises(InputError):
        boot_report.parse(encode(form), AT)


def test_known_hosts_has_no_pattern_and_no_address_that_the_guest_chose(report, tool):
    assert tool("instance known-hosts web1")[:2] == (1, "")
    report(), report("b", "198.51.100.3")
    assert tool("instance known-hosts")[:2] == (0, f"b {KEY}\n{NAMES} {KEY}\n")
    assert tool("instance wait web1")[:2] == (0, f"{AT}\n")


@pytest.mark.parametrize("by", ["port", "file", "lease"])
def test_a_confirmed_address_is_printed_and_preferred(report, tool, folder, monkeypatch, by):
    report(address=AT if by == "port" else "198.51.100.9", is_confirmed=by == "port")
    with open(folder / "a.yaml", "a") as file:
        file.write(f"\nnics: {{mac: {MAC}, addresses: [{f'{AT}/24' * (by == 'file')}]}}")
    monkeypatch.setattr(addresses, "LEASES", folder)
    leases = {"198.51.100.9": 1, AT: 2**40 if by == "lease" else 1}  # 1 has expired
    rows = [{"ip-address": at, "mac-address": MAC, "expiry-time": t} for at, t in leases.items()]
    (folder / "virbr0.status").write_text(json.dumps(rows))
    (folder / "virbr1.status").touch()
    assert tool("instance known-hosts web1").out == f"{NAMES},{AT} {KEY}\n"
    assert tool("instance wait web1").out == f"{AT}\n"
    (row,) = (row for row in tool("instance list --format json").json if row["id"] == "a")
    assert (row["address"], row["booted"]) == (AT, True)


@pytest.mark.parametrize("owner", ["host", "file", "report", "request"])
def test_the_address_of_the_host_or_another_guest_is_never_printed(
    records, report, tool, folder, owner
):
    if owner == "file":
        (folder / "c.yaml").write_text(f"id: c\nnics: {{mac: 52:54:00:00:00:01, addresses: {AT}}}")
    elif owner == "report":
        report("b")
    elif owner == "request":
        records.note_request(Instance("b"), "1", AT)
    report(address="127.0.0.1" if owner == "host" else AT, is_confirmed=owner == "host")
    assert tool("instance known-hosts web1").out == f"{NAMES} {KEY}\n"
    waited = tool("instance wait web1")
    assert waited[:2] == (0, "") and "no address" in waited.err


def test_a_name_that_two_instances_have_gets_no_key(report, tool, folder):
    report()
    (folder / "c.yaml").write_text("id: c\nhostname: A.example.org")
    assert tool("instance known-hosts").out == f"web1 {KEY}\n"


def test_wait_ends_once_a_client_that_never_reports_has_asked(records, tool):
    threading.Timer(
        0.3, records.note_request, [Instance("a", report_boot=True), "1", AT, "Ignition"]
    ).start()
    result = tool("instance wait web1")
    assert result.status == 1 and "runs Ignition" in result.err


def test_wait_blocks_until_the_report_and_reset_forgets_it(report, tool, folder):
    threading.Timer(0.3, report).start()
    assert tool("instance wait web1 --format json").json["host_keys"] == [KEY]
    assert tool("instance reset web1").status == 0
    late = tool("instance wait web1 --timeout 0")
    assert late.status == 1 and "explain web1" in late.err
    assert (folder / "a.yaml").exists()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "report_boot: true"),
        ("report_boot: true\nnmae: x", "c.yaml:3: unknown key"),
        ("report_boot: true\ndomain: web9\nprofiles: absent", "c.yaml:4: there is no profile"),
        ("report_boot: true\nprofiles: absent", "c.yaml:3: there is no profile"),
        ('report_boot: true\nuser_data: \'{"ignition": {"version": "3.0.0"}}\'', "Ignition"),
    ],
)
def test_wait_says_at_once_why_no_report_will_come(records, tool, folder, text, cause):
    (folder / "c.yaml").write_text(f"id: c\n{text}")
    result = tool("instance wait c")
    assert result.status and cause in result.err


@pytest.mark.parametrize("format", ["RFC4716", "PEM"])
def test_the_password_is_decrypted_with_its_key_alone(
    need, records, tool, tmp_path, monkeypatch, format
):
    need("ssh-keygen")
    for name, type in [("key", "rsa -b 2048"), ("other", "rsa -b 2048"), ("ed", "ed25519")]:
        words = ["ssh-keygen", "-qN", "", "-m", format, "-t", *type.split(), "-f", tmp_path / name]
        subprocess.run(words, check=True)
    assert tool("instance password web1 --key", tmp_path / "key").status == 1
    script = "ssh-keygen -em PKCS8 -f key.pub >pem"
    script += "; printf Grüß1 | openssl pkeyutl -encrypt -pubin -inkey pem"
    encrypted = subprocess.check_output(script, shell=True, cwd=tmp_path)
    records.post_password(Instance("a"), "1", base64.b64encode(encrypted))
    assert tool("instance password web1 --key", tmp_path / "key") == (0, "Grüß1\n", "")
    for name, cause in [
        ("other", "not the key"),
        ("ed", "not an RSA"),
        ("key.pub", "not a private"),
    ]:
        result = tool("instance password web1 --key", tmp_path / name)
        assert result[:2] == (2, "") and cause in result.err
    locking = ["ssh-keygen", "-qpP", "", "-N", "open sesame", "-m", format, "-f", tmp_path / "key"]
    subprocess.run(locking, check=True, capture_output=True)
    assert "passphrase" in tool("instance password web1 --key", tmp_path / "key").err
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    monkeypatch.setattr("getpass.getpass", lambda _: "open sesame")
    assert tool("instance password web1 --key", tmp_path / "key").out == "Grüß1\n"
