"""Each datapath is whole, and one that is off stays out of the agent."""

import subprocess
import sys

import pytest

from ovn_metadata.agent import datapaths
from ovn_metadata.config import reading
from ovn_metadata.config.datapaths import DATAPATHS
from ovn_metadata.host import processes

ASSEMBLE = """
import sys
from ovn_metadata.cmd import agent
from ovn_metadata.config import reading
from ovn_metadata.agent import datapaths
from ovn_metadata.datapath.parts import Parts

config = reading.load(sys.argv[1:])
parts = Parts(config, lambda: None)
for name in [*config.datapaths, *datapaths.retired(config)]:
    datapaths.source(name, parts)
    datapaths.driver(name, parts, lambda attachment: None)
print(*sys.modules)
"""


def flags(directory, datapaths):
    path = directory / "agent.conf"
    path.write_text(f"[DEFAULT]\nstate_path = {directory}\n[metadata]\ndatapaths = {datapaths}\n")
    return [f"--config-file={path}"]


@pytest.mark.parametrize(
    ("datapath", "absent"),
    [
        ("namespace", ["datapath.br_meta.", "macvtap", "datapath.redirect"]),
        ("macvtap", ["datapath.br_meta.", "source.ovn", "ovs.vswitch"]),
    ],
)
def test_a_datapath_that_is_off_is_not_imported(tmp_path, datapath, absent):
    argv = [sys.executable, "-c", ASSEMBLE, *flags(tmp_path, datapath)]
    modules = subprocess.check_output(argv, text=True).split()
    assert f"ovn_metadata.datapath.{DATAPATHS[datapath].mechanism}.driver" in modules
    unwanted = [*absent, "diagnosis", "demo"]
    assert not [name for name in modules if any(part in name for part in unwanted)]


def test_a_datapath_is_retired_if_it_has_run_or_is_replaced(tmp_path):
    config = reading.load(flags(tmp_path, "namespace"))
    config.state.create()
    assert datapaths.retired(config) == []
    assert datapaths.retired(config, thorough=True) == ["flow", "bridge"]
    trace = config.state.shared / processes.haproxy_config_file(DATAPATHS["macvtap"].namespace)
    trace.parent.mkdir()
    trace.touch()
    assert "macvtap" in datapaths.retired(config)
    assert "namespace" in datapaths.retired(reading.load(flags(tmp_path, "flow")))
    assert "namespace" not in datapaths.retired(reading.load(flags(tmp_path, "bridge")))
