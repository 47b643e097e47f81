import json
from typing import NamedTuple

import pytest

from ovn_metadata.cmd.main import main


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "instances").mkdir()
    return tmp_path / "instances"


@pytest.fixture
def config(tmp_path, folder):
    path = tmp_path / "agent.conf"
    path.write_text(f"[DEFAULT]\nstate_path = {tmp_path}\n")
    return path


@pytest.fixture
def tool(config, capsys):
    """Runs `ovn-metadata` in this process. Words of the first argument are split."""

    def run(words, *more):
        status = main(["--config-file", str(config), *words.split(), *map(str, more)])
        return Result(status, *capsys.readouterr())

    return run


def stop(directory):
    """Stop following a directory, as the end of its process would."""
    directory._task.close()
    with directory._lock:
        directory._lock.wait_for(lambda: directory._passes % 2 == 0)
        directory._advance = lambda _: 3600  # for a pass that is about to begin
    if directory.watches._inotify:
        directory.watches._inotify.close()
