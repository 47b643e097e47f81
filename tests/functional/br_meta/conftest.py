import pytest

from tests.functional.rigs.bridge import BridgeRig
from tests.functional.rigs.flow import FlowRig


@pytest.fixture
def flow(request, agent):
    return FlowRig(request)


@pytest.fixture
def bridge(request, agent):
    return BridgeRig(request)


@pytest.fixture(params=[FlowRig, BridgeRig], ids=["flow", "bridge"])
def either(request, agent):
    return request.param(request)
