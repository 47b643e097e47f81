"""Each module is one story on one machine, so its tests run in order and stop at a failure."""

import pytest

from ovn_metadata.sandbox import seal
from tests.sandbox.scope import scope
from tests.system.systemd import hypervisor
from tests.system.systemd.manual_steps import Operator


@pytest.fixture(scope="module")
def sealed():
    if not seal.is_sealed():
        pytest.skip(seal.obstacle() or "this process was not sealed")
    with scope():
        yield


@pytest.fixture(scope="module")
def host(sealed, need):
    need("systemd-nspawn")
    with hypervisor.booted() as machine:
        yield machine


@pytest.fixture(scope="module")
def operator(host):
    return Operator(host)


@pytest.fixture(autouse=True)
def journal_is_shown_on_failure(host):
    yield
    print(host.attempt(f"journalctl -u {hypervisor.UNIT} -o short-precise | tail -n 40").stdout)
