import pytest

from tests.functional.northbound.operator import Operator
from tests.sandbox.agent import Agent


@pytest.fixture
def nb(host, need):
    """A northbound database with no other part of OVN."""
    need("ovn-nbctl", "ovsdb-server")
    operator = Operator.with_empty_database(host)
    yield operator
    operator.close()


@pytest.fixture
def tool(host):
    """The operator's tool, with no agent running."""
    return Agent(host)
