"""Install the last release, and build the working tree's wheel. pip needs its index, so this runs
before the tests, which are sealed. The release borrows this environment's libraries.
"""

import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

RELEASE = "f975c43"
TOP = Path(__file__).parents[3]
CACHE = Path(sys.prefix, "upgrade")
PREFIX = CACHE / RELEASE
WHEELS = CACHE / "wheels"
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
PIP_IN_PREFIX = [*PIP, "--python", PREFIX / "bin/python"]


def git(*arguments):
    command = ["git", "-c", f"safe.directory={TOP}", "-C", TOP, *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout


def install_release(source):
    try:
        archive = git("archive", RELEASE)
    except subprocess.CalledProcessError:
        sys.exit(f"this needs commit {RELEASE}; in a shallow clone, run 'git fetch --unshallow'")
    subprocess.run(["tar", "-x", "-C", source], input=archive, check=True)
    venv.create(PREFIX, symlinks=True, clear=True)
    (packages,) = PREFIX.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    subprocess.run([*PIP_IN_PREFIX, "install", "--no-warn-conflicts", source], check=True)


def build_wheel(source):
    droppings = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "venv")
    shutil.copytree(TOP, source, symlinks=True, ignore=droppings, dirs_exist_ok=True)
    shutil.rmtree(WHEELS, ignore_errors=True)
    subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", WHEELS, source], check=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as old, tempfile.TemporaryDirectory() as new:
        if not (PREFIX / "bin/ovn-metadata").exists():
            install_release(old)
        build_wheel(new)
