"""Fetches the image's base, before anything is sealed: python -m tests.system.image.base

No registry is asked. The base is the Debian of the other rigs, whose apt has the packages at hand.
"""

from tests.system.systemd import debian

WHEELS = debian.BUILT / "image-wheels"

if __name__ == "__main__":
    debian.run_once(f"""python3 -m venv /tmp/venv; rm -rf /out/{WHEELS.name}
        /tmp/venv/bin/pip wheel --quiet --wheel-dir /out/{WHEELS.name} . setuptools
        rm /out/{WHEELS.name}/ovn_metadata_agent-*""")
