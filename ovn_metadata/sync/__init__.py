"""The level-triggered loop that makes the host and the guest table follow the sources."""
