"""What the agent needs of Python, the kernel and haproxy."""

from __future__ import annotations

import contextlib
import os
import pkgutil
import re
import sys
from pathlib import Path

from ovn_metadata.config import Config
from ovn_metadata.diagnosis.verdicts import Verdict, fault, ok, remark
from ovn_metadata.errors import Error
from ovn_metadata.system import programs

OLDEST_HAPROXY = (2, 4)  # for .if in its config

# A Python that was built on an old system, or without these libraries' headers, lacks them.
_PYTHON_NEEDS = (
    *("ssl", "ctypes", "zlib"),
    *("os:pidfd_open", "os:memfd_create", "os:eventfd", "signal:pidfd_send_signal"),
)
# The kernel's build options. The module of NET_CLS_BPF is cls_bpf, and so on.
_EVERY_DATAPATH = ("VETH", "INET_DIAG", "INET_DIAG_DESTROY")
_TC = ("NET_SCH_INGRESS", "NET_CLS_BPF", "NET_ACT_MIRRED")
_NFTABLES = ("NF_TABLES", "NF_TABLES_INET", "NF_TABLES_NETDEV", "NFT_LIMIT", "NFT_FWD_NETDEV")
_KERNEL_NEEDS = {
    "tap": (*_TC, *_NFTABLES, "NF_TABLES_BRIDGE"),
    "macvtap": (*_TC, *_NFTABLES, "NET_SCH_HTB", "NETFILTER_EGRESS"),
}


def python() -> Verdict:
    lacking = []
    for name in _PYTHON_NEEDS:
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            lacking.append(name.replace(":", "."))
    if lacking:
        detail = f"{sys.executable} was built without {', '.join(lacking)}"
        return fault("Python", detail, "install the agent on your distribution's python3")
    return ok("Python", sys.version.split()[0])


def haproxy() -> Verdict:
    try:
        found = re.search(r"version ((\d+)\.(\d+)\S*)", programs.run("haproxy", "-v"))
    except Error as error:
        return fault("haproxy", str(error))
    oldest = ".".join(map(str, OLDEST_HAPROXY))
    if not found:
        return remark("haproxy", f"'haproxy -v' names no version; it must be {oldest} or later")
    if (int(found[2]), int(found[3])) < OLDEST_HAPROXY:
        return fault("haproxy", f"{found[1]} is too old", f"install {oldest} or later")
    return ok("haproxy", found[1])


def kernel(config: Config, root: Path = Path("/")) -> Verdict:
    release = os.uname().release
    try:
        os.close(os.pidfd_open(os.getpid()))
    except OSError as error:
        step = "use Linux 5.3 or later; in a container, allow that system call"
        return fault("kernel", f"{release} refuses pidfd_open: {error.strerror}", step)
    further = (name for each in config.datapaths for name in _KERNEL_NEEDS.get(each, ()))
    needs = sorted({*_EVERY_DATAPATH, *further})
    modules = root / "lib/modules" / release
    built = _read(root / "proc/config.gz", root / f"boot/config-{release}", modules / "config")
    if not built:
        detail = f"cannot tell how {release} was built; it needs CONFIG_{', CONFIG_'.join(needs)}"
        return remark("kernel", detail)
    options = dict(re.findall(r"^CONFIG_(\w+)=([ym])$", built, re.MULTILINE))
    if lacking := [f"CONFIG_{name}" for name in needs if name not in options]:
        step = "use your distribution's kernel; macvtap needs Linux 5.16 or later"
        return fault("kernel", f"{release} was built without {', '.join(lacking)}", step)
    installed = _read(modules / "modules.dep")  # a container has none, and loads the host's
    options.pop("NF_TABLES_BRIDGE", None)  # it may be "m", but is part of nf_tables
    loadable = [name.lower().removeprefix("net_") for name in needs if options.get(name) == "m"]
    if installed and (lacking := [name for name in loadable if f"/{name}.ko" not in installed]):
        step = "install this kernel's extra modules"
        return fault("kernel", f"{modules} lacks the module {', '.join(lacking)}", step)
    return ok("kernel", release)


def _read(*paths: Path) -> str:
    """Return the text of the first file that can be read, if any."""
    import gzip  # only once `python` has found zlib

    for path in paths:
        with contextlib.suppress(OSError):
            content = path.read_bytes()
            return (gzip.decompress(content) if path.suffix == ".gz" else content).decode()
    return ""
