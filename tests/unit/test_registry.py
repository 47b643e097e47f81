"""Each datapath is whole, and one that is off stays out of the agent."""

import subprocess
import sys

import pytest

from ovn_metadata.config import reading
from ovn_metadata.config.datapaths import DATAPATHS
from ovn_metadata.datapath import registry
from ovn_metadata.host import processes

ASSEMBLE = """
import sys
from ovn_metadata.cmd import agent
from ovn_metadata.config import reading
from ovn_metadata.datapath import registry
from ovn_metadata.datapath.parts import Parts

config = reading.load(sys.argv[1:])
parts = Parts(config, lambda: None)
for name in [*config.datapaths, *registry.retired(config)]:
    registry.get(name).source(parts)
    registry.get(name).driver(parts, lambda attachment: None)
print(*sys.modules)
"""


def flags(directory, datapaths):
    path = directory / "agent.conf"
    path.write_text(f"[DEFAULT]\nstate_path = {directory}\n[metadata]\ndatapaths = {datapaths}\n")
    return [f"--config-file={path}"]


@pytest.mark.parametrize("name", DATAPATHS)
def test_a_datapath_has_its_diagnosis_and_its_demo(name):
    assert registry.module(name, "diagnosis").DIAGNOSIS
    assert registry.module(name, "demo").TOPOLOGY.settings["metadata.datapaths"] == name


@pytest.mark.parametrize(
    ("datapath", "absent"),
    [
        ("namespace", ["datapath.br_meta.", "datapath.macvtap.", "datapath.redirect."]),
        ("macvtap", ["datapath.br_meta.", "datapath.on_ovn.", "ovs.vswitch"]),
    ],
)
def test_a_datapath_that_is_off_costs_its_descriptor_alone(tmp_path, datapath, absent):
    argv = [sys.executable, "-c", ASSEMBLE, *flags(tmp_path, datapath)]
    modules = subprocess.check_output(argv, text=True).split()
    assert f"ovn_metadata.datapath.{datapath}.driver" in modules
    unwanted = [*absent, "diagnosis", "demo"]
    assert not [name for name in modules if any(part in name for part in unwanted)]


def test_a_datapath_is_retired_if_it_has_run_or_is_replaced(tmp_path):
    config = reading.load(flags(tmp_path, "namespace"))
    config.state.create()
    assert registry.retired(config) == []
    assert registry.retired(config, thorough=True) == ["flow", "bridge"]
    trace = config.state.shared / processes.haproxy_config_file(registry.get("macvtap").namespace)
    trace.parent.mkdir()
    trace.touch()
    assert "macvtap" in registry.retired(config)
    assert "namespace" in registry.retired(reading.load(flags(tmp_path, "flow")))
    assert "namespace" not in registry.retired(reading.load(flags(tmp_path, "bridge")))
