"""Which files are read. oslo.config looks for the implicit ones in the home directory first."""

import sys

import pytest
from oslo_config import cfg

from ovn_metadata.config import ini, reading, selection
from ovn_metadata.errors import InputError

TREE = [
    "neutron.conf",
    "neutron-ovn-metadata-agent.conf",
    "neutron.conf.d/b.conf",
    "neutron.conf.d/a.conf",
    "neutron.conf.d/.hidden.conf",
    "neutron-ovn-metadata-agent.conf.d/a.conf",
    "neutron-ovn-agent.conf",
    "neutron-ovn-agent.conf.d/a.conf",
    "own.ini",
    "extra/a.conf",
]


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for name in TREE:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"[DEFAULT]\nseen = {name}\n")
    return tmp_path


def order(parse):
    conf = cfg.ConfigOpts()
    conf.register_opt(cfg.MultiStrOpt("seen", default=[]))
    parse(conf)
    return conf.seen, conf


@pytest.mark.parametrize(
    ("program", "flags"),
    [
        ("neutron-ovn-metadata-agent", ""),
        ("neutron-ovn-metadata-agent", "--config-file own.ini"),
        ("neutron-ovn-metadata-agent", "--config-dir extra"),
        ("neutron-ovn-agent", ""),
        ("neutron-ovn-agent", "--config-file neutron.conf --config-file own.ini"),
        ("ovn-metadata-agent", "--config-file=neutron.conf --config-file own.ini"),
        ("ovn-metadata", "--config-file own.ini --config-dir extra --config-file neutron.conf"),
    ],
)
def test_it_reads_what_neutrons_agent_would_in_that_order(home, monkeypatch, program, flags):
    monkeypatch.setattr(sys, "argv", [f"/usr/bin/{program}"])
    argv, prog = flags.split(), program if "neutron" in program else selection.NEUTRONS[1]
    theirs, _ = order(lambda conf: conf(argv, project="neutron", prog=prog))
    ours, conf = order(lambda conf: reading.parse(conf, argv))
    assert ours == theirs
    assert [path for path in ini.paths(conf) if path.startswith(str(home))] == [
        str(home / name) for name in theirs
    ]
    helpers, _ = order(lambda other: reading.parse(other, reading.flags(conf), implicit=False))
    assert helpers == theirs


def test_otherwise_neutrons_files_are_left_alone():
    assert order(lambda conf: reading.parse(conf, ["--config-file", "own.ini"]))[0] == ["own.ini"]


@pytest.mark.parametrize("program", ["neutron-ovn-metadata-agent", "neutron-ovn-agent"])
@pytest.mark.parametrize("flags", ["", "--config-file neutron.conf --config-dir extra"])
def test_the_images_defaults_lie_beneath_neutrons_files(home, monkeypatch, program, flags):
    monkeypatch.setattr(sys, "argv", [program])
    (home / "ovn-metadata-agent.conf.d").mkdir()
    (home / "ovn-metadata-agent.conf.d/image.conf").write_text("[DEFAULT]\nseen = image\n")
    assert order(lambda conf: reading.parse(conf, flags.split()))[0][0] == "image"


@pytest.mark.parametrize(
    ("program", "kind"),
    [("neutron-ovn-agent", "ovn-agent"), ("neutron-ovn-metadata-agent", "metadata-agent")],
)
def test_it_registers_as_the_agent_whose_name_it_has(home, monkeypatch, program, kind):
    monkeypatch.setattr(sys, "argv", [program])
    (home / "own.ini").write_text("[AGENT]\nextensions = metadata\n")
    assert reading.load(["--config-file=own.ini"]).register_as == kind


def test_it_replaces_no_agent_that_has_other_extensions(home, monkeypatch):
    (home / "own.ini").write_text("[agent]\nextensions = qos_hwol, metadata\n")
    assert reading.load(["--config-file=own.ini"]).register_as == "metadata-agent"
    monkeypatch.setattr(sys, "argv", ["neutron-ovn-agent"])
    with pytest.raises(InputError, match=r"own\.ini:2.* names qos_hwol, .*run this agent beside"):
        reading.load(["--config-file=own.ini"])
