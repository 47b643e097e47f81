"""The suite that runs once for each rig: what holds whatever carries a request."""
