"""The stages that a request passes through, in that order. Its answer passes back through them."""

from ovn_metadata.proxy.stage import Stage
from ovn_metadata.proxy.stages import boots, forward, identify, limits, newcomers, queue, stale

STAGES: list[type[Stage]] = [
    newcomers.Newcomers,
    identify.Identify,
    limits.Limits,
    boots.Boots,
    stale.Stale,
    queue.Queue,
    forward.Forward,
]
