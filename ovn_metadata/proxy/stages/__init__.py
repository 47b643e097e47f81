"""The stages that a request passes through, in that order, on its way to `forward`."""

from ovn_metadata.proxy.stage import Stage
from ovn_metadata.proxy.stages import identify, identity, limits, tokens

STAGES: list[type[Stage]] = [identify.Identify, limits.Limits, tokens.Tokens, identity.Identity]
