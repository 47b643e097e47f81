"""What tools/release refuses, and what tools/describe-commands makes for a package."""

import shutil
import subprocess
import sys

import pytest

from ovn_metadata.cmd.main import COMMANDS
from tests.manual import ROOT


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, **options)


@pytest.mark.parametrize(
    ("heading", "is_dirty", "cause"),
    [("## 3.1.4", True, "not clean"), ("## 3.1.40", False, "no heading '## 3.1.4'")],
)
def test_a_release_needs_a_clean_tree_and_a_changelog(tmp_path, heading, is_dirty, cause):
    for name in ["tools", "ovn_metadata"]:
        (tmp_path / name).mkdir()
    shutil.copy(ROOT / "tools/release", tmp_path / "tools")
    (tmp_path / "ovn_metadata/__init__.py").write_text('__version__ = "3.1.4"\n')
    (tmp_path / "CHANGELOG.md").write_text(f"{heading}\n")
    commit = "git init; git add .; git -c user.name=a -c user.email=a@example.org commit -m a"
    run("sh", "-ec", commit, cwd=tmp_path, check=True)
    if is_dirty:
        (tmp_path / "stray").touch()
    done = run(tmp_path / "tools/release")
    assert (done.returncode, cause in done.stderr) == (2, True)
    assert not (tmp_path / "dist").exists()


def test_the_reference_of_commands_is_current():
    done = run(sys.executable, ROOT / "tools/describe-commands", "--check")
    assert (done.returncode, done.stderr) == (0, "")


@pytest.fixture(scope="module")
def share(tmp_path_factory):
    root = tmp_path_factory.mktemp("root")
    run(sys.executable, ROOT / "tools/describe-commands", "--root", root, check=True)
    return root / "usr/share"


def test_the_manual_pages_have_every_command_and_the_agents_flags(share):
    page = (share / "man/man8/ovn-metadata.8").read_text()
    assert all(f".SS ovn-metadata {name}\n" in page for name in [*COMMANDS, "instance create"])
    assert r"\-\-config\-dir" in (share / "man/man8/ovn-metadata-agent.8").read_text()
    assert "nova_metadata_host" in (share / "man/man5/ovn-metadata-agent.conf.5").read_text()


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("sta", ["status"]),
        ("--config-file a instance cre", ["create"]),
        ("check-config --off", ["--offline"]),
        ("status --format ''", ["text", "json"]),
        ("install --key ''", []),  # and so files
    ],
)
def test_bash_completes_commands_flags_and_choices(share, typed, offered):
    script = f""". {share}/bash-completion/completions/ovn-metadata
        COMP_WORDS=(ovn-metadata {typed}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
        _ovn_metadata; echo "${{COMPREPLY[@]}}" """
    assert run("bash", "-c", script, check=True).stdout.split() == offered
