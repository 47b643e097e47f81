"""Starts real cloud-init in a guest. tox unpacks both generations into its environment."""

import json
import sys
from pathlib import Path

# Debian 12's, 22.4, takes a 503 to its probe as final. Debian 13's, 25.1, asks again without end.
OLD, NEW = GENERATIONS = "cloud-init", "cloud-init-trixie"

# In a container, cloud-init ignores the machine's DMI and goes by the environment of process 1.
_AS_A_NOVA_GUEST = r"""
    environ=$(mktemp -p /run/tmp)
    printf 'container=sandbox\0product_name=OpenStack Nova\0' >$environ
    mount --bind $environ /proc/1/environ
    for path in /etc /var; do mount --bind -o ro $path $path; done
    exec "$@"
"""


def as_a_nova_guest(generation=OLD):
    """Return the prefix of a command that finds cloud-init, and cannot write in /etc or /var."""
    return [
        *["unshare", "--mount", "sh", "-ec", _AS_A_NOVA_GUEST, "sh"],
        *["env", "no_proxy=*", f"PYTHONPATH={sys.prefix}/{generation}"],
    ]


def read(guest, source, directory, generation=OLD):
    """Return what a data source made of the instance; None if it found no data source."""
    script = Path(__file__).with_name("real_cloud_init.py")
    command = [*as_a_nova_guest(generation), sys.executable, script, source, directory]
    return json.loads(guest.run(command, timeout_s=280))
