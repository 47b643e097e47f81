"""The sandbox as fixtures. A run that uses one of them seals itself, and so does each xdist worker.

sealed   an empty network and an empty /run, which go with all their processes after the test
host     a hypervisor in there, with nothing running
nova     the stand-in Nova
agent    the agent on `host`, configured for `nova` and not started
cloud    OVN, with `host` as its chassis
"""

import os
import shlex
import shutil
import sys

import pytest

from ovn_metadata.sandbox import seal
from tests.sandbox.agent import Agent
from tests.sandbox.cloud import Cloud
from tests.sandbox.host import Host
from tests.sandbox.nova import Nova
from tests.sandbox.scope import scope

LOG_LINES_SHOWN = {"agent": 150}  # of any other daemon's log, the last 10


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(specs):
    if not seal.obstacle():
        for spec in specs:
            spec.python = shlex.join([sys.executable, "-m", seal.__name__, sys.executable])


def pytest_collection_finish(session):
    needed = any("sealed" in getattr(item, "fixturenames", ()) for item in session.items)
    is_worker = hasattr(session.config, "workerinput")
    if needed and not is_worker and not seal.is_sealed() and not seal.obstacle():
        seal.enter()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and not hasattr(report, "wasxfail"):
        _forbid_skip_in_ci(report)
    elif report.failed and seal.is_sealed():
        for log in sorted(seal.DIRECTORY.glob("*/*.log")):
            lines = log.read_text(errors="replace").splitlines()
            if shown := lines[-LOG_LINES_SHOWN.get(log.stem, 10) :]:
                report.sections.append((f"{log.stem} on {log.parent.name}", "\n".join(shown)))
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    if report.skipped:
        _forbid_skip_in_ci(report)
    return report


def _forbid_skip_in_ci(report):
    if os.environ.get("CI", "").lower() in ("true", "1"):
        report.outcome = "failed"
        report.longrepr = f"CI runs every test, but this one was not run. {report.longrepr[-1]}"


@pytest.fixture(scope="session")
def need():
    """`need("qemu-system-x86_64")` skips a test that lacks a program; in CI, it fails."""

    def check(*programs):
        if missing := [program for program in programs if not shutil.which(program)]:
            pytest.skip(f"not installed: {', '.join(missing)}; tools/test installs what is needed")

    return check


@pytest.fixture
def sealed():
    if not seal.is_sealed():
        pytest.skip(seal.obstacle() or "this process was not sealed")
    with scope():
        yield


@pytest.fixture
def host(sealed):
    return Host()


@pytest.fixture
def nova(sealed):
    server = Nova()
    yield server
    server.stop()


@pytest.fixture
def agent(host, nova, need):
    need("haproxy")
    return Agent(host)


@pytest.fixture
def cloud(host, need):
    need("ovn-northd", "ovn-controller", "ovs-vswitchd", "ethtool")
    return Cloud(host)
