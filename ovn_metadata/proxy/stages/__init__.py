"""The stages that a request passes through, in that order. Its answer passes back through them."""

from ovn_metadata.proxy.stage import Stage
from ovn_metadata.proxy.stages import forward, identify, limits

STAGES: list[type[Stage]] = [
    identify.Identify,
    limits.Limits,
    forward.Forward,
]
