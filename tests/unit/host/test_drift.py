import pytest
from pyroute2.netlink import rtnl
from pyroute2.netlink.rtnl import ndmsg

from ovn_metadata.host import drift


@pytest.mark.parametrize(
    ("kind", "state", "expected"),
    [
        pytest.param(rtnl.RTM_DELNEIGH, ndmsg.NUD_FAILED, True, id="a static neighbour is deleted"),
        pytest.param(
            rtnl.RTM_NEWNEIGH, ndmsg.NUD_PERMANENT, True, id="a static neighbour is replaced"
        ),
        pytest.param(rtnl.RTM_NEWNEIGH, ndmsg.NUD_REACHABLE, False, id="a neighbour is learnt"),
        pytest.param(rtnl.RTM_DELNEIGH, ndmsg.NUD_NOARP, False, id="a multicast entry expires"),
        pytest.param(rtnl.RTM_DELROUTE, ndmsg.NUD_NOARP, True, id="a route is deleted"),
        pytest.param(rtnl.RTM_NEWLINK, 0, True, id="a link changes"),
    ],
)
def test_the_kernels_own_housekeeping_is_no_drift(kind, state, expected):
    assert drift.may_be_drift(kind, state) is expected
