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
