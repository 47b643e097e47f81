"""The stages that a request passes through, in that order. Its answer passes back through them."""

from ovn_metadata.proxy.stage import Stage
from ovn_metadata.proxy.stages import (
    boots,
    forward,
    guards,
    identify,
    identity,
    limits,
    newcomers,
    queue,
    stale,
    tokens,
)

STAGES: list[type[Stage]] = [
    newcomers.Newcomers,
    identify.Identify,
    limits.Limits,
    guards.Guards,
    tokens.Tokens,
    identity.Identity,
    boots.Boots,
    stale.Stale,
    queue.Queue,
    forward.Forward,
]
