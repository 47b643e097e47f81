"""Signed identity: the issuer, and the agent's client of it."""
