import dataclasses
import errno
import os
import subprocess
import sys

import pytest

from ovn_metadata.config import reading
from ovn_metadata.diagnosis import requirements

RELEASE = os.uname().release
BUILT_IN = """VETH INET_DIAG INET_DIAG_DESTROY NET_SCH_INGRESS NET_ACT_MIRRED NET_SCH_HTB NF_TABLES
    NF_TABLES_INET NF_TABLES_NETDEV NF_TABLES_BRIDGE NFT_FWD_NETDEV NFT_LIMIT"""


def kernel(root, *datapaths):
    config = dataclasses.replace(reading.load(["--config-file=/dev/null"]), datapaths=datapaths)
    return requirements.kernel(config, root)


def test_a_missing_option_or_module_is_named_if_a_datapath_needs_it(tmp_path):
    assert kernel(tmp_path, "tap").state == "remark"
    modules = tmp_path / "lib/modules" / RELEASE
    modules.mkdir(parents=True)
    (modules / "config").write_text(
        "".join(f"CONFIG_{name}=y\n" for name in BUILT_IN.split())
        + "CONFIG_NET_CLS_BPF=m\n# CONFIG_NETFILTER_EGRESS is not set\n"
    )
    assert kernel(tmp_path, "tap").state == "ok"
    assert kernel(tmp_path, "macvtap").detail.endswith("without CONFIG_NETFILTER_EGRESS")
    (modules / "modules.dep").write_text("kernel/net/sched/cls_u32.ko.xz:\n")
    assert kernel(tmp_path, "tap").detail.endswith("lacks the module cls_bpf")
    assert kernel(tmp_path, "namespace").state == "ok"
    (modules / "modules.dep").write_text("kernel/net/sched/cls_bpf.ko.xz:\n")
    assert kernel(tmp_path, "tap").state == "ok"


def test_a_kernel_without_pidfd_open_is_a_fault(tmp_path, monkeypatch):
    def refuse(pid):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(os, "pidfd_open", refuse)
    assert "Linux 5.3" in kernel(tmp_path).next_step


@pytest.mark.parametrize(
    ("banner", "state"),
    [
        ("HA-Proxy version 2.2.9-2+deb11u6 2023/10/28 - https://haproxy.org/", "fault"),
        ("HAProxy version 2.4.24-0ubuntu0.22.04.1 2023/10/31", "ok"),
        ("HAProxy version 3.0.11-1 2025/06/02", "ok"),
    ],
)
def test_haproxy_must_be_recent(monkeypatch, banner, state):
    monkeypatch.setattr(requirements.programs, "run", lambda *_: banner)
    assert requirements.haproxy().state == state


def test_a_python_that_lacks_a_part_is_named_and_gives_no_traceback():
    script = """import os, sys
sys.modules["_ssl"] = sys.modules["_ctypes"] = None
del os.pidfd_open
from ovn_metadata.cmd.main import main
sys.exit(main(["check-config"]))"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "")
    assert "built without ssl, ctypes, os.pidfd_open" in done.stdout
