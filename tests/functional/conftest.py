import pytest

from tests.functional import rigs

RIGS = rigs.discover()


@pytest.fixture(params=RIGS)
def rig(request, sealed, agent, nova):
    """Runs a test once on each datapath. See `rigs.Rig`."""
    made = RIGS[request.param](request)
    yield made
    made.close()
