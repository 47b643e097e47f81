"""The package as users get it, away from the checkout. pip needs its index, so this is not sealed.

Each installation borrows its dependencies from this environment, which saves fetching them again.
"""

import configparser
import json
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest

TOP = Path(__file__).parents[3]


def run(*command, cwd="/"):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def git_url(source):
    run("git", "init", "-q", cwd=source)
    run("git", "add", ".", cwd=source)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    run("git", *author, "commit", "-qm", "All of it", cwd=source)
    return f"git+{source.as_uri()}"


def wheel(source):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", source.parent, source)
    return next(source.parent.glob("*.whl"))


@pytest.fixture(params=[wheel, git_url])
def installed(request, tmp_path):
    """Return the bin directory of an installation whose source is gone."""
    source, prefix = tmp_path / "source", tmp_path / "venv"
    droppings = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "venv")
    shutil.copytree(TOP, source, symlinks=True, ignore=droppings)
    venv.create(prefix, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", prefix / "bin/python"]
    run(*pip, "install", "--no-deps", request.param(source))
    shutil.rmtree(source)
    (packages,) = prefix.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return prefix / "bin"


def test_the_demo_runs_and_install_finds_its_files(installed, tmp_path):
    where = run(installed / "python", "-c", "import ovn_metadata; print(ovn_metadata.__file__)")
    assert Path(where).is_relative_to(installed.parent)
    assert "checks passed" in run(installed / "ovn-metadata", "demo")

    root = tmp_path / "root"
    placed = json.loads(run(installed / "ovn-metadata", "install", "--root", root, "--format=json"))
    assert {each["action"] for each in placed["files"]} == {"created"}
    named = {
        program
        for each in placed["files"]
        for program in re.findall(rf"{installed}/[\w-]+", (root / each["path"][1:]).read_text())
    }
    assert len(named) == 4  # the agent, the tool, rootwrap and the helper
    assert all(map(shutil.which, named))


def test_every_dependency_is_at_its_lower_bound():
    setup = configparser.ConfigParser()
    setup.read(TOP / "setup.cfg")
    requirements = re.sub(r"\[.*\]|,<.*", "", setup["options"]["install_requires"]).split()
    bounds = dict(each.split(">=") for each in requirements)
    assert {name: metadata.version(name) for name in bounds} == bounds
