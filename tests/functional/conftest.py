import pytest

from tests.functional import rigs

RIGS = rigs.discover()


@pytest.fixture(params=RIGS)
def rig(request, sealed, agent, nova):
    """Runs a test once on each datapath. See `rigs.Rig`."""
    made = RIGS[request.param](request)
    yield made
    made.close()



@pytest.fixture(params=["namespace", "flow"])
def ovn_datapath(request, agent):
    """Runs a test on both datapaths that follow the southbound."""
    agent.configure({"metadata.datapaths": request.param})


@pytest.fixture
def guest(cloud):
    """A plugged guest at 10.0.0.10, which can use IPv6 too. The agent is not started."""
    return cloud.add_guest(cloud.add_network("10.0.0.0/24", "fd00::/64"), subnets=(0, 1))
