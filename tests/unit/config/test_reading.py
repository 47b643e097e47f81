import codecs
import json
import subprocess
import sys
from pathlib import Path

import pytest

from ovn_metadata.cmd.main import main
from ovn_metadata.config import ini, reading
from ovn_metadata.errors import InputError

TOP = Path(__file__).parents[3]
PLAIN = """\
[DEFAULT]
# Schlüssel
metadata_proxy_shared_secret = sécret
nova_metadata_port = 8000
[metadata]
datapaths = namespace,macvtap
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "agent.conf"


def load(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return reading.load(["--config-file", str(path)])


@pytest.fixture
def check(path, capsys):
    """Return check-config's exit status, and what it says of the text of a file."""

    def run(text):
        path.write_text(text)
        status = main(["--config-file", str(path), "check-config", "--offline", "--format=json"])
        said = capsys.readouterr().out
        assert "hunter2" not in said
        return status, [
            f"{each['detail']}: {each['next_step']}".removeprefix(f"{path}:")
            for each in json.loads(said)["checks"]
            if each["name"] in ("options", "spelling") and each["state"] == "fault"
        ]

    return run


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + PLAIN.encode(),
        PLAIN.replace("[metadata]", "\ufeff[metadata]"),
        PLAIN.replace("\n", "\r\n").encode("utf-16"),
        PLAIN.encode("utf-32-be"),
        PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("\n", "\r"),
        PLAIN.encode().replace("ü".encode(), b"\xfc"),
        PLAIN.replace("sécret", '"sécret"').replace("8000", "'8000'"),
        PLAIN + "backend =\npublish_networks =\n[ovn]\novsdb_probe_interval = ''\n",
        PLAIN + "[database]\nconnection = mysql://neutron:pa$word@db/neutron\n",
    ],
    ids=["bom", "joined", "utf-16", "32", "crlf", "cr", "latin-1", "quoted", "empty", "others"],
)
def test_a_file_means_the_same_however_it_was_saved(path, content):
    config = load(path, content)
    assert (config.shared_secret, config.nova.port) == ("sécret", 8000)
    assert config == load(path, PLAIN)


def test_a_file_that_is_no_config_is_refused(path):
    with pytest.raises(InputError, match=r"agent.conf:3: not UTF-8"):
        load(path, PLAIN.encode("latin-1"))
    with pytest.raises(InputError, match="which is no config file"):
        load(path, b"#" * (ini.MAX_FILE_BYTES + 1))
    assert load(path, b"#" * ini.MAX_FILE_BYTES).backend == "nova"
    with pytest.raises(InputError, match="give it as --config-dir"):
        reading.load(["--config-file", str(path.parent)])


@pytest.mark.parametrize(
    ("text", "status", "message"),
    [
        ("metadata_proxy_shared_secret hunter2", 2, "2: No ':' or '='"),
        (
            "metadata_proxy_shared_secret = a$hunter2",
            2,
            "2: [DEFAULT] metadata_proxy_shared_secret",
        ),
        ("nova_metadata_port = http", 2, "2: [DEFAULT] nova_metadata_port"),
        ("debug = perhaps", 2, "2: [DEFAULT] debug"),
        ("nova_metadata_port = 1\n metadata_proxy_shared_secret = hunter2", 2, "is indented"),
        ("metadata_proxy_user = a\n metadata_proxy_shared_secret = hunter2", 2, "is indented"),
        ("metadata_proxy_shared_secert = hunter2", 1, "as [DEFAULT] metadata_proxy_shared_secret"),
        ("Nova-Metadata-Host = nova", 1, "as [DEFAULT] nova_metadata_host"),
        ("nova_metadata_ip = 10.0.0.1", 1, "as [DEFAULT] nova_metadata_host"),
        ("backend = local", 1, "2: [DEFAULT] backend is ignored: write it as [metadata] backend"),
        ("[agent]\nnova_metadata_host = nova", 1, "as [DEFAULT] nova_metadata_host"),
        ("[default]\ndebug = true", 1, "as [DEFAULT] debug"),
        ("[metdata]\nbackend = local", 1, "3: [metdata] backend is ignored"),
        ("[metadata]\ncolour = blue", 1, "3: [metadata] colour is no option"),
        ("metadata_proxy_shared_secret = hunter2 # ours", 1, "looks like a comment"),
        ("metadata_proxy_shared_secret = \u201chunter2\u201d", 1, "typographic quotes"),
    ],
)
def test_a_mistake_is_named_with_its_line_and_without_the_secret(check, text, status, message):
    found_status, (found,) = check(f"[DEFAULT]\n{text}\n")
    assert (found_status, message in found) == (status, True), found


@pytest.mark.parametrize(
    "text, mode", [("1", "true"), ("ON", "true"), ("No", "false"), ("Private", "private")]
)
def test_publish_networks_takes_every_spelling_of_a_boolean(path, text, mode):
    assert load(path, f"[metadata]\npublish_networks = {text}").publish_networks == mode


def test_options_of_neutron_are_no_mistakes(check):
    assert not check("""\
[DEFAULT]
debug =
metadata_workers = 2
transport_url = rabbit://openstack:hunter2@controller
metadata_proxy_shared_secret = hunter2#1
[cache]
backend = dogpile.cache.memcached
[agent]
extensions = metadata,qos_hwol
root_helper = sudo neutron-rootwrap /etc/neutron/rootwrap.conf
[OVS]
ovsdb_timeout = 10
[ovn]
ovn_metadata_enabled = true
""")[1]


def test_the_sample_sets_every_default_when_uncommented(path, check):
    lines = (TOP / "etc/ovn-metadata-agent.conf.sample").read_text().splitlines()
    text = "\n".join(line if line.startswith("# ") else line.removeprefix("#") for line in lines)
    assert load(path, text) == load(path, "")
    assert not check(text)[1]


def test_the_sample_and_the_manual_are_current():
    subprocess.run([sys.executable, TOP / "tools/describe-options", "--check"], check=True)


@pytest.mark.parametrize(
    ("text", "has_socket", "uri"),
    [
        ("[metadata]\ndatapaths = tap", True, "qemu:///system"),
        ("[metadata]\ndatapaths = tap", False, ""),
        ("[metadata]\ndatapaths = tap\n[libvirt]\nuri =", True, ""),
        ("[metadata]\ndatapaths = namespace", True, ""),
        ("[libvirt]\nuri = test:///default", False, "test:///default"),
    ],
)
def test_libvirt_is_followed_where_it_is_of_use(need, path, monkeypatch, text, has_socket, uri):
    need("virsh")
    monkeypatch.setattr(reading, "_LIBVIRT_SOCKETS", [path] * has_socket)
    path.write_text(text)
    assert reading.load(["--config-file", str(path)]).libvirt_uri == uri
