"""Logging is the whole process's, so each test runs a script."""

import os
import subprocess
import sys

import pytest

PROLOGUE = """
import logging, os, sys
from oslo_config import cfg
from ovn_metadata.agent import log_queue, logs
from ovn_metadata.config import reading
from ovn_metadata.errors import Error
from ovn_metadata.system import conditions

def set_up(*flags):
    logs.register_options(conf := cfg.ConfigOpts())
    logs.set_up(reading.parse(conf, ["--config-file", "agent.conf", *flags]))

set_up(*sys.argv[1:])
log, LOG = log_queue.LogQueue(), logging.getLogger("test")
log.take_over()
"""
EPILOGUE = """
sys.stdout.flush()
any(log.flush() for _ in range(FLUSHES))
os._exit(0)
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "agent.conf").touch()

    def run(script, *flags, flushes=60):
        source = f"FLUSHES = {flushes}\n{PROLOGUE}{script}{EPILOGUE}"
        return subprocess.check_output(
            [sys.executable, "-c", source, *flags], cwd=tmp_path, text=True
        ).splitlines()

    return run


SURPRISE = """
try:
    raise OSError("the cause")
except OSError as error:
    LOG.warning("expected: %s", error)
    LOG.exception("unexpected")
"""


def test_a_warning_names_its_cause_once_and_a_surprise_keeps_its_traceback(run):
    warning, surprise, traceback, *_ = run(SURPRISE)
    assert warning.endswith(" expected: the cause")
    assert surprise.endswith(" unexpected: OSError: the cause") and "Traceback" in traceback


def test_control_characters_are_escaped(run):
    [line] = run(r"LOG.info('%s', 'é\x1b[2J\nforged\x9b 100%')")
    assert line.endswith(r" é\x1b[2J\nforged\x9b 100%")


def test_lines_for_the_journal_begin_with_their_priority(run):
    as_under_systemd = """
os.environ["JOURNAL_STREAM"] = "{0.st_dev}:{0.st_ino}".format(os.fstat(1))
set_up()
log.take_over()
LOG.info("news")
"""
    news, warning, *surprise = (line[:3] for line in run(as_under_systemd + SURPRISE))
    assert (news, warning, set(surprise)) == ("<6>", "<4>", {"<3>"})


FLOOD = """
for number in range(2 * log_queue.MOST_WAITING):
    LOG.info("a line")
for _ in range(2):
    log.flush()
    log.check()
print(log.dropped > 0, *(condition["detail"] for condition in conditions.status()))
"""


def test_a_log_that_nobody_reads_stalls_nobody_and_is_reported(run, tmp_path):
    os.mkfifo(tmp_path / "log")
    with open(os.open(tmp_path / "log", os.O_RDONLY | os.O_NONBLOCK)):
        said = run(FLOOD, "--log-file=log", flushes=0)
    assert said == ["True the log cannot be written: nothing reads it"]


def test_a_full_disk_is_reported(run):
    [said] = run(FLOOD, "--log-file=/dev/full", flushes=0)
    assert said.startswith("True the log cannot be written") and "No space left" in said


@pytest.mark.parametrize(
    "text",
    [
        "not a config",
        "[loggers]\nkeys=root\n[formatters]\nkeys=\n[handlers]\nkeys=h\n[handler_h]\nclass=1/0",
    ],
)
def test_a_broken_log_config_changes_nothing(run, tmp_path, text):
    (tmp_path / "logging.conf").write_text(text)
    [line] = run("""
try:
    set_up("--log-config-append=logging.conf")
except Error as error:
    LOG.info("%s", error)
""")
    assert "cannot set up logging" in line
