"""An agent whose loop has stalled still says so."""

from ovn_metadata.agent.metrics import Metrics
from ovn_metadata.cmd.main import main
from ovn_metadata.config import State, reading
from ovn_metadata.errors import Error
from ovn_metadata.system import control, unix_socket


def stalled():
    raise Error("the sync loop has stalled")


def test_a_stalled_loop_is_a_condition(tmp_path):
    config = reading.load(["--config-file", "/dev/null", "--state_path", str(tmp_path)])
    families = Metrics(stalled, lambda: config).collect()
    samples = [(each.name, each.labels, each.value) for one in families for each in one.samples]
    assert ("ovn_metadata_conditions", {"kind": "loop_stalled"}, 1) in samples


def test_status_names_a_stalled_loop(tmp_path, capsys):
    (config := tmp_path / "agent.conf").write_text(f"[DEFAULT]\nstate_path = {tmp_path}\n")
    (state := State(tmp_path / "ovn-metadata")).create()
    control.serve(unix_socket.listen(state.agent_control, 0o600), {"status": stalled})
    assert main(["--config-file", str(config), "status"]) == 1
    assert "the sync loop has stalled" in capsys.readouterr().out
