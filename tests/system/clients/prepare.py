"""Unpacks Debian's Ignition and two generations of cloud-init into the virtual environment."""

import subprocess
import sys
from pathlib import Path

PACKAGES = {"bookworm": ["cloud-init", "ignition"], "trixie": ["cloud-init"]}


def unpacked(suite):
    return Path(sys.prefix, f"clients-{suite}")


if __name__ == "__main__":
    for suite, packages in PACKAGES.items():
        tool = Path(__file__).parents[3] / "tools/unpack-debian"
        subprocess.run([tool, unpacked(suite), suite, *packages], check=True)
