import configparser
import json
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from oslo_rootwrap import wrapper

from ovn_metadata.cmd.main import main
from ovn_metadata.config import reading

CONFIG = "/etc/ovn-metadata/ovn-metadata-agent.conf"
CONTEXT = ["--privsep_context", "ovn_metadata.host.helper.CONTEXT"]
SOCKET = ["--privsep_sock_path", "/tmp/tmpa_1b2c3d/privsep.sock"]


@pytest.fixture
def install(tmp_path, capsys):
    def run(*flags):
        assert main(["install", "--root", str(tmp_path), "--format=json", *flags]) == 0
        found = json.loads(capsys.readouterr().out)["files"]
        return {each["path"]: each["action"] for each in found}

    return run


@pytest.fixture
def admitted(install, tmp_path):
    """Return the program that rootwrap would run for some arguments of privsep-helper."""
    install()
    parser = configparser.RawConfigParser()
    parser.read(tmp_path / "etc/ovn-metadata/rootwrap.conf")
    config = wrapper.RootwrapConfig(parser)
    filters = wrapper.load_filters([f"{tmp_path}{path}" for path in config.filters_path])

    def program(*arguments):
        try:
            found = wrapper.match_filter(filters, ["privsep-helper", *arguments], config.exec_dirs)
        except (wrapper.NoFilterMatched, wrapper.FilterMatchNotExecutable):
            return None
        return Path(found.exec_path).name

    return program


def test_an_operators_file_is_never_overwritten(install, tmp_path):
    assert set(install("--dry-run").values()) == {"created"}
    assert not list(tmp_path.iterdir())
    install()
    config, unit = tmp_path / CONFIG[1:], tmp_path / "etc/systemd/system/ovn-metadata-agent.service"
    assert stat.S_IMODE(config.stat().st_mode) == 0o640
    assert reading.load(["--config-file", str(config)]).proxy_user == "ovn-metadata-proxy"
    config.write_text("mine")
    unit.unlink()
    unit.symlink_to("/dev/null")  # masked
    assert sorted(install().values()) == ["kept"] * 2 + ["unchanged"] * 7
    assert (config.read_text(), unit.is_symlink()) == ("mine", True)


def test_a_package_chooses_the_user_and_the_programs_place(install, tmp_path):
    text = "".join(
        (tmp_path / path[1:]).read_text()
        for path in install("--user=neutron", "--bin-dir=/usr/bin/")
    )
    assert "\nUser=neutron\nExecStart=/usr/bin/ovn-metadata-agent " in text
    assert "\nneutron ALL = (root) NOPASSWD: /usr/bin/ovn-metadata-rootwrap " in text
    assert str(tmp_path) not in text
    assert "/opt/" not in text


@pytest.mark.parametrize("flag", ["--user=a b", "--user=ALL", "--bin-dir=bin", "--bin-dir=/a,b"])
def test_what_cannot_go_into_sudoers_is_refused(tmp_path, flag):
    assert main(["install", "--root", str(tmp_path), flag]) == 2
    assert not list(tmp_path.iterdir())


def test_rootwrap_admits_up_to_eight_configs(admitted):
    pair = [
        "--config-file",
        "/etc/neutron/neutron_ovn_metadata_agent.ini",
        "--config-dir",
        "/etc/a/conf.d",
    ]
    for count in range(9):
        assert admitted(*(pair * 4)[: 2 * count], *CONTEXT, *SOCKET) == "ovn-metadata-helper"
    assert not admitted(*pair * 5, *CONTEXT, *SOCKET)


@pytest.mark.parametrize(
    "arguments",
    [
        *(
            ["--config-file", path, *CONTEXT, *SOCKET]
            for path in ["--log-file=/etc/a", "etc/a", "/etc/a\n"]
        ),
        ["--log-file", "/etc/passwd", *CONTEXT, *SOCKET],
        ["--privsep_context", "os.system", *SOCKET],
        [*CONTEXT, "--privsep_sock_path", "/run/docker.sock"],
        [*CONTEXT, *SOCKET, "--config-file=/tmp/a"],
    ],
)
def test_rootwrap_admits_nothing_else(admitted, arguments):
    assert not admitted(*arguments)


def test_the_agent_starts_without_what_only_the_tools_or_metrics_need():
    script = "import sys, ovn_metadata.cmd.agent; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"prometheus_client", "prettytable", "webob", "ovn_metadata.diagnosis"} & {*modules}
