"""The names under which `ps` and `top` show our Python processes, and by which we know them."""

from pathlib import Path

HELPER, PROXY = b"ovn-meta-helper", b"ovn-meta-proxy"


def take(name: bytes) -> None:
    Path("/proc/self/comm").write_bytes(name)
