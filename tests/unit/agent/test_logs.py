import subprocess
import sys

SCRIPT = """
import logging
from oslo_config import cfg
from ovn_metadata.config import reading
from ovn_metadata.agent import logs

logs.register_options(cfg.CONF)
logs.set_up(reading.parse(cfg.CONF, ["--config-file", "agent.conf"]))
try:
    raise OSError("the cause")
except OSError as error:
    logging.getLogger("test").warning("expected: %s", error)
    logging.getLogger("test").exception("unexpected")
"""


def test_a_warning_names_its_cause_once_and_a_surprise_keeps_its_traceback(tmp_path):
    (tmp_path / "agent.conf").touch()
    said = subprocess.check_output([sys.executable, "-c", SCRIPT], cwd=tmp_path, text=True)
    warning, surprise, traceback, *_ = said.splitlines()
    assert warning.endswith(" expected: the cause")
    assert surprise.endswith(" unexpected: OSError: the cause")
    assert "Traceback" in traceback
