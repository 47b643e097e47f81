import base64
import configparser
import json
import re
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from oslo_privsep import capabilities
from oslo_rootwrap import wrapper

from ovn_metadata.cmd.main import main
from ovn_metadata.config import reading
from ovn_metadata.host import helper, units
from ovn_metadata.installation import layout
from ovn_metadata.store.format import instance_file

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


def test_the_config_and_a_masked_unit_are_never_overwritten(install, tmp_path):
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


def test_a_generated_file_says_so_and_is_replaced_and_another_is_copied_first(install, tmp_path):
    for path in set(install()) - {CONFIG}:
        assert "Written by 'ovn-metadata install'" in (tmp_path / path[1:]).read_text()
    unit, sudoers = (layout.below(tmp_path, path) for path in (layout.UNIT, layout.SUDOERS))
    unit.write_text("mine")
    sudoers.chmod(0o640)
    sudoers.write_text(sudoers.read_text() + "# of another version\n")
    assert sorted(install().values()) == ["replaced"] * 2 + ["unchanged"] * 7
    assert set(install().values()) == {"unchanged"}
    copies = layout.below(tmp_path, layout.REPLACED).iterdir()
    assert [path.read_text() for path in copies] == ["mine"]


def test_a_package_chooses_the_user_and_the_programs_place(install, tmp_path):
    text = "".join(
        (tmp_path / path[1:]).read_text()
        for path in install("--user=neutron", "--bin-dir=/usr/bin/")
    )
    assert "\nUser=neutron\nExecStart=/usr/bin/ovn-metadata-agent " in text
    assert "\nneutron ALL = (root) NOPASSWD: /usr/bin/ovn-metadata-rootwrap " in text
    assert str(tmp_path) not in text
    assert "/opt/" not in text


def test_the_user_stays_until_another_is_named(install, tmp_path):
    install("--user=neutron")
    assert set(install().values()) == {"unchanged"}
    replaced = [path for path, action in install("--user=root").items() if action == "replaced"]
    assert replaced == list(
        map(str, [layout.UNIT, layout.SYSUSERS, layout.TMPFILES, layout.SUDOERS])
    )
    assert "\nUser=root\n" in layout.below(tmp_path, layout.UNIT).read_text()


@pytest.mark.parametrize("user", ["ovn-metadata", "neutron", "root"])
def test_uninstall_removes_all_but_what_was_edited(install, tmp_path, capsys, user):
    def left(*flags):
        assert main(["uninstall", "--root", str(tmp_path), *flags]) == 0
        capsys.readouterr()
        return [path.name for path in tmp_path.rglob("*") if path.is_file()]

    placed = install(f"--user={user}", "--bin-dir=/usr/bin")
    with (tmp_path / CONFIG[1:]).open("a") as config:
        config.write("# mine\n")
    assert len(left("--dry-run")) == len(placed)
    assert left() == left() == ["ovn-metadata-agent.conf"]


def test_a_packages_unit_is_not_hidden_and_its_files_are_not_removed(install, tmp_path):
    install()
    unit = layout.below(tmp_path, layout.UNIT)
    packaged = layout.below(tmp_path, layout.packaged(layout.UNIT))
    packaged.parent.mkdir(parents=True)
    unit.rename(packaged)
    assert set(install().values()) == {"unchanged"}
    assert main(["uninstall", "--root", str(tmp_path)]) == 0
    assert not unit.exists() and packaged.exists() and (tmp_path / CONFIG[1:]).exists()


@pytest.mark.parametrize(("systemd", "is_filtered"), [(0, False), (254, False), (255, True)])
def test_what_would_break_sudo_is_left_out_for_an_older_systemd(systemd, is_filtered):
    contents = {file.path: file.content for file in layout.files(layout.Target(systemd=systemd))}
    unit = contents[layout.UNIT].decode()
    implying = re.findall(r"^(?:Lock|Memory|Protect|Restrict|SystemCall)\w+=", unit, re.MULTILINE)
    assert bool(implying) == is_filtered
    assert unit.endswith("\n\n[Install]\nWantedBy=multi-user.target\n")
    bounds = re.search(r"CapabilityBoundingSet=(.*)", unit.replace("\\\n", ""))[1].split()
    needed = {capabilities.CAPS_BYVALUE[each] for each in helper.CONTEXT.conf.capabilities}
    assert needed <= set(bounds)


def test_the_unit_is_read_with_the_operators_drop_ins(install, tmp_path, need):
    need("systemd-analyze")
    directory = layout.below(tmp_path, layout.UNIT).parent
    assert units.settings(tmp_path) == {}
    install()
    assert units.settings(tmp_path)["User"] == "ovn-metadata"
    flags = units.config_flags(units.settings(tmp_path))
    assert flags == [("--config-file", CONFIG)]
    (directory / f"{units.NAME}.d").mkdir()
    (directory / f"{units.NAME}.d/a.conf").write_text(
        "[Service]\nUser = neutron\r\nExecStart=\r\n#User=x\r\n"
        "ExecStart=/a --config-file=/etc/a \\\r\n  --config-dir '/etc/b'\r\n"
    )
    assert units.settings(tmp_path)["User"] == "neutron"
    flags = units.config_flags(units.settings(tmp_path))
    assert flags == [("--config-file", "/etc/a"), ("--config-dir", "/etc/b")]


def ssh_key(tmp_path, name, ending="\n"):
    blob = b"\0\0\0\x0bssh-ed25519\0\0\0\x20" + name.encode().ljust(32)
    key = f"ssh-ed25519 {base64.b64encode(blob).decode()} {name}: #1"
    (tmp_path / name).write_bytes(f"# mine{ending}{key}{ending}".encode("utf-8-sig"))
    return key, f"--key={tmp_path / name}"


def test_a_libvirt_host_gets_a_config_and_a_profile_with_the_keys(install, tmp_path):
    keys, flags = zip(ssh_key(tmp_path, "a"), ssh_key(tmp_path, "b", "\r\n"), strict=True)
    install()
    assert install("--libvirt", *flags, flags[0])[CONFIG] == "replaced"
    config = reading.load(["--config-file", str(tmp_path / CONFIG[1:])])
    assert ("tap" in config.datapaths, config.backend) == (True, "local")
    assert config.libvirt_uri == "qemu:///system"
    profile = layout.below(tmp_path, config.instance_dir) / "profiles/default.yaml"
    assert stat.S_IMODE(profile.stat().st_mode) == 0o640
    read = instance_file.layer(profile.read_text(), str(profile), "profile")
    assert [key for each in read.values["public_keys"] for key in each.keys] == list(keys)
    assert (read.values["report_boot"], read.warnings) == (True, ())
    assert set(install("--libvirt", *flags).values()) == {"unchanged"}
    assert install()[CONFIG] == "kept"


def test_for_the_operators_config_and_profile_the_lines_to_add_are_printed(
    install, tmp_path, capsys
):
    (old, old_flag), (new, new_flag) = ssh_key(tmp_path, "old"), ssh_key(tmp_path, "new")
    install("--libvirt", old_flag)
    mine = "[DEFAULT]\nstate_path = /var/lib/ovn-metadata\n"
    (tmp_path / CONFIG[1:]).write_text(mine)
    assert main(["install", "--root", str(tmp_path), "--libvirt", old_flag, new_flag]) == 0
    said = capsys.readouterr().out
    assert "    [libvirt]\n    uri = qemu:///system\n" in said
    assert (new in said, old in said, "report_boot" in said) == (True, False, False)
    assert (tmp_path / CONFIG[1:]).read_text() == mine


@pytest.mark.parametrize("text", [None, "", "hello", "-----BEGIN OPENSSH PRIVATE KEY-----\nb3Bl"])
def test_a_bad_key_is_refused_before_anything_is_written(tmp_path, capsys, text):
    if text is not None:
        (tmp_path / "key").write_text(text)
    assert main(["install", f"--root={tmp_path}/root", "--libvirt", f"--key={tmp_path}/key"]) == 2
    assert str(tmp_path / "key") in capsys.readouterr().err
    assert not (tmp_path / "root").exists()


@pytest.mark.parametrize(
    "flag", ["--key=a", "--user=a b", "--user=ALL", "--bin-dir=bin", "--bin-dir=/a,b"]
)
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
