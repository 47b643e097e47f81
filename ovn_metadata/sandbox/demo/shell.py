"""`demo --shell`: a shell on the sandbox's host, with the cloud still running."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess

from ovn_metadata.model import METADATA_IPV4
from ovn_metadata.sandbox.demo.story import Story
from ovn_metadata.sandbox.guest import META_DATA


def stay(story: Story) -> None:
    """Return when the user leaves the shell."""
    agent, guests = story.agent, story.guests
    story.step(
        "Look around",
        "This shell is inside the sandbox, which goes when you leave. "
        f"'guest NAME COMMAND' runs a command in {' or '.join(guests)}. Try:",
    )
    for command in [
        f"guest red curl -s {METADATA_IPV4}{META_DATA}",
        *story.suggestions,
        "ovn-metadata --help",
        f"tail {agent.log_path}",
    ]:
        story.quote(command)
    print(flush=True)
    programs = agent.host.directory / "bin"
    programs.mkdir()
    names = "|".join(guests)
    in_guest = f"""case "$1" in
        {names}) name=$1; shift; PS1="($name) # " exec ip netns exec "$name" "${{@:-sh}}";;
        *) echo "usage: guest {names} [COMMAND...]" >&2; exit 2;;
    esac"""
    tool = f'exec {shlex.join(map(str, agent.tool_argv()))} "$@"'
    for name, script in [("guest", in_guest), ("ovn-metadata", tool)]:
        (programs / name).write_text(f"#!/bin/sh\n{script}\n")
        (programs / name).chmod(0o755)
    # No web proxy can be reached from in here, and curl would try to.
    environment = {
        name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")
    }
    environment |= {
        "PATH": f"{programs}:{os.environ['PATH']}",
        "PS1": "(sandbox) # ",
        "HISTFILE": os.devnull,
        "TMPDIR": "/run/tmp",
    }
    shell = ["bash", "--noprofile", "--norc"] if shutil.which("bash") else ["sh"]
    subprocess.run(shell, env=environment, cwd=agent.host.directory, check=False)
