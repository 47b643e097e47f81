import pytest

pytest.register_assert_rewrite("tests.functional.trust.checks")


@pytest.fixture(params=["namespace", "flow"])
def ovn_datapath(request, agent):
    """Runs a test on both datapaths that follow the southbound."""
    agent.configure({"metadata.datapaths": request.param})


@pytest.fixture
def guest(cloud):
    """A plugged guest at 10.0.0.10, which can use IPv6 too. The agent is not started."""
    return cloud.add_guest(cloud.add_network("10.0.0.0/24", "fd00::/64"), subnets=(0, 1))
