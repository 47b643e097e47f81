"""Installs Vault from conda-forge below this virtual environment. Run it with `python -m`."""

import asyncio
import sys
from pathlib import Path

PREFIX = Path(sys.prefix) / "vault"
PROGRAM = PREFIX / "bin/vault"


async def install():
    import rattler

    virtual = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], ["vault>=1.19"], virtual_packages=virtual)
    await rattler.install(records, PREFIX, cache_dir=PREFIX.with_name("conda"), show_progress=False)


if __name__ == "__main__" and not PROGRAM.exists():
    asyncio.run(install())
