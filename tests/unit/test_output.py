"""No name in a file, a row or a request steers the operator's terminal."""

import json
import sys

import pytest

from ovn_metadata.cmd import output
from ovn_metadata.cmd.main import main

ODD = "a\033]0;title\007\033[31m\r\x9b\u202eb"


def is_harmless(text):
    return text.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    "words",
    [
        ["instance", "list"],
        ["instance", "validate"],
        ["instance", "show", "web1"],
        ["instance", "show", ODD],
        ["check-config", "--offline"],
    ],
)
def test_commands_escape_file_names(tmp_path, capsys, words):
    files = tmp_path / "instances"
    files.mkdir()
    (files / f"{ODD}.json").write_text(json.dumps({"id": "web1"}))
    (files / f"{ODD}-broken.json").write_text("{")
    (config := tmp_path / "agent.conf").write_text(f"[DEFAULT]\nstate_path = {tmp_path}\n")
    main(["--config-file", str(config), *words])
    printed = "".join(capsys.readouterr())
    assert r"a\x1b]0;title\x07" in printed
    assert is_harmless(printed)


def test_our_colours_alone_reach_a_terminal(capsys, monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    with output.escaping():
        print(output.paint("\033[32mé\udcff", "red"))
    assert capsys.readouterr().out == "\033[31m\\x1b[32mé\\udcff\033[0m\n"


def test_a_name_adds_no_line_to_a_table_or_a_warning(capsys):
    assert output.table(["name"], [["a\nb"]]).splitlines() == ["NAME", r"a\nb"]
    output.warn("a\nb")
    assert capsys.readouterr().err.count("\n") == 1
