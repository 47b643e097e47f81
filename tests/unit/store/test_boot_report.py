import threading
import urllib.parse

import pytest
import webob
import yaml

from ovn_metadata.config import State
from ovn_metadata.model import Caller
from ovn_metadata.proxy.backends.local.backend import LocalBackend
from ovn_metadata.store.directory.instances import InstanceDirectory
from ovn_metadata.store.views import boot_report
from tests.unit.store.samples import KEY, OTHER_KEY

FORM = {"hostname": "*", "pub_key_rsa": "N/A", "pub_key_ed25519": f"{KEY} root@bank\n"}


@pytest.fixture
def ask(folder, tmp_path):
    (folder / "a.yaml").write_text("id: a\nname: web1\nhostname: a.example.org\nreport_boot: true")
    (folder / "b.yaml").write_text("id: b\nname: '*'\nreport_boot: true")
    (folder / "quiet.yaml").write_text("id: quiet")
    (folder / "broken.yaml").write_text("id: c\nnmae: c")
    state = State(tmp_path / "ovn-metadata")
    state.create()
    backend = LocalBackend(InstanceDirectory(folder).load(), state.passwords)

    def send(form=FORM, instance="a", address="10.0.0.2", path=boot_report.PATH):
        body = urllib.parse.urlencode(form).encode() if isinstance(form, dict) else form
        request = webob.Request.blank(path, method="POST" if body else "GET", body=body)
        return backend.answer(request, Caller(instance, "", address))

    return send


def test_only_an_instance_with_report_boot_is_asked_and_heard(ask):
    path = "/openstack/latest/vendor_data2.json"
    config = yaml.safe_load(ask(b"", path=path).json["cloud-init"])
    assert config["phone_home"]["url"] == "http://169.254.169.254/ovn-metadata/boot"
    assert ask(b"", "quiet", path=path).json == {"static": {}}
    assert ask(instance="quiet").status_code == 404


def test_a_refused_file_gets_503_and_no_file_404(ask):
    assert [ask(b"", id, path="/openstack").status_code for id in "cd"] == [503, 404]


def test_the_first_report_stands_and_names_nothing(ask, tool):
    assert tool("instance known-hosts web1")[:2] == (1, "")
    assert ask().status_code == 200
    assert ask({"pub_key_ed25519": OTHER_KEY}, address="10.0.0.9").status_code == 409
    assert tool("instance known-hosts")[:2] == (0, f"web1,a.example.org,10.0.0.2 {KEY}\n")


def test_neither_a_pattern_nor_anothers_address_gets_on_a_line(ask, tool):
    ask(instance="b")
    assert tool("instance known-hosts b").out == f"b,10.0.0.2 {KEY}\n"
    ask()
    assert tool("instance known-hosts b").out == f"b {KEY}\n"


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
def test_a_bad_report_is_refused_and_does_not_count(ask, form):
    assert [ask(form).status_code, ask(b"").status_code, ask().status_code] == [400, 405, 200]


def test_wait_blocks_until_the_report_and_prints_the_address(ask, tool):
    late = tool("instance wait web1 --timeout 0")
    assert late.status == 1 and "explain web1" in late.err
    assert "report_boot: true" in tool("instance wait quiet").err
    threading.Timer(0.3, ask).start()
    assert tool("instance wait web1")[:2] == (0, "10.0.0.2\n")
    assert tool("instance wait web1 --format json").json["host_keys"] == [KEY]
