"""What the manual names exists: its commands, flags, options, files and links."""

import argparse
import configparser
import itertools
import re
import shlex

import pytest

from ovn_metadata.cmd import main
from ovn_metadata.config import options
from ovn_metadata.guest import tag_devices
from tests import manual

PARSERS = {"ovn-metadata": main.build_parser, "ovn-metadata-tag-devices": tag_devices.build_parser}

pytestmark = pytest.mark.parametrize("page", manual.PAGES, ids=lambda page: page.name)


@pytest.fixture(autouse=True)
def complaints_are_raised(monkeypatch):
    def error(parser, message):
        raise ValueError(f"{parser.prog}: {message}")

    monkeypatch.setattr(argparse.ArgumentParser, "error", error)


def calls(lines):
    """Yield the program and arguments of each part of a pipeline that runs one of ours."""
    for line in lines:
        for part in re.split(r" (?:\||&&|;) ", line):
            if part.partition(" ")[0] in PARSERS:
                program, *arguments = shlex.split(part.partition(" > ")[0], comments=True)
                yield program, arguments


def test_commands_in_blocks_parse(page):
    for program, arguments in calls(manual.commands(page)):
        try:
            PARSERS[program]().parse_args(arguments)
        except SystemExit as ended:  # --help or --version
            assert not ended.code


def test_commands_in_prose_exist_and_have_the_flags_named(page, capsys):
    """Prose leaves out the program's name and required arguments, and has placeholders."""
    mentions = [
        f"ovn-metadata {text}" if text.partition(" ")[0] in main.COMMANDS else text
        for text in manual.quoted(page)
    ]
    for program, arguments in calls(mentions):
        command = itertools.takewhile(re.compile(r"[a-z][\w-]*").fullmatch, arguments)
        with pytest.raises(SystemExit, match="0"):
            PARSERS[program]().parse_args([*command, "--help"])
        offered = re.findall(r"--[\w-]+", capsys.readouterr().out)
        assert set(re.findall(r"--[\w-]+", " ".join(arguments))) <= set(offered), arguments


def test_options_in_config_examples_exist(page):
    known = {
        (section or "DEFAULT", option.dest)
        for section, members in options.list_opts()
        for option in members
    }
    for block in manual.blocks(page, "ini"):
        if not block.startswith("[Service]"):
            example = configparser.RawConfigParser(default_section="")
            example.read_string(block)
            assert {(section, name) for section in example for name in example[section]} <= known


def test_the_files_and_tox_environments_named_exist(page):
    text = "\n".join([*manual.commands(page), *manual.quoted(page)])
    for path in re.findall(r"^(?:bench|docs|etc|ovn_metadata|tests|tools)/[\w./-]*", text, re.M):
        assert (manual.ROOT / path).exists()
    for names in re.findall(r"(?:tox|tox run|tools/test) -e ([\w,]+)", text):
        for name in names.split(","):
            assert f"[testenv:{name}]" in (manual.ROOT / "tox.ini").read_text()


def test_links_and_their_anchors_resolve(page):
    for link in manual.links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in manual.anchors(target), link
