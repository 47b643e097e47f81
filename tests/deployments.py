"""How three deployments of OpenStack lay out the files of Neutron's agent, and start it.

In each the right secret wins only if the files are read in the order of Neutron's agent.
"""

import os
from pathlib import Path
from typing import NamedTuple

from tests.sandbox.nova import PORT, SECRET

PROGRAM, SUCCESSOR = "neutron-ovn-metadata-agent", "neutron-ovn-agent"
NEUTRON_UID = 42424
SOUTHBOUND, VSWITCH = 6642, 6640
WRAPPER = "#!/bin/sh\necho 'Starting a side container' >&2\nexit 1\n"

_SOUTHBOUND = f"[ovn]\novn_sb_connection = tcp:127.0.0.1:{SOUTHBOUND}\n"
_VSWITCH = f"[ovs]\novsdb_connection = tcp:127.0.0.1:{VSWITCH}\novsdb_timeout = 10\n"
_NOVA = f"[DEFAULT]\nnova_metadata_host = 127.0.0.1\nnova_metadata_port = {PORT}\n"
_RIGHT, _WRONG = (f"[DEFAULT]\nmetadata_proxy_shared_secret = {each}\n" for each in (SECRET, "old"))
_NOT_OURS = """\
[DEFAULT]
transport_url = rabbit://openstack:password@192.0.2.9:5672//
[oslo_concurrency]
lock_path = $state_path/lock
[agent]
root_helper = sudo neutron-rootwrap /etc/neutron/rootwrap.conf
[privsep]
helper_command = sudo neutron-rootwrap /etc/neutron/rootwrap.conf privsep-helper
"""
_NEUTRONS_LOGGERS = """\
[loggers]
keys = root,neutron
[handlers]
keys = stdout,null
[formatters]
keys = context
[logger_root]
level = WARNING
handlers = null
[logger_neutron]
level = INFO
handlers = stdout
qualname = neutron
[handler_null]
class = logging.NullHandler
args = ()
[handler_stdout]
class = StreamHandler
args = (sys.stdout,)
formatter = context
[formatter_context]
class = oslo_log.formatters.ContextFormatter
"""


class File(NamedTuple):
    text: str
    uid: int = 0
    mode: int = 0o644


class Deployment(NamedTuple):
    uid: int
    flags: list[str]
    files: dict[str, File]
    socket: str
    log: str = ""  # else standard output
    tool_flags: list[str] | None = None  # for `ovn-metadata`, if they are not the same
    program: str = PROGRAM

    def lay_out(self, root):
        """Write the files below `root`, and make the directories that are Neutron's volumes."""
        for name, file in self.files.items():
            path = root / name.lstrip("/")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(file.text)
            path.chmod(file.mode)
            os.chown(path, file.uid, file.uid)
        for volume in self.volumes:
            (root / volume.lstrip("/")).mkdir(parents=True, exist_ok=True)
            os.chown(root / volume.lstrip("/"), NEUTRON_UID, NEUTRON_UID)

    @property
    def volumes(self):
        below = [str(Path(path).parent) for path in (self.socket, self.log) if path]
        return sorted({"/var/lib/neutron", *below})


def _flags(*paths):
    return [word for path in paths for word in ("--config-file", path)]


def kolla():
    main, own = "/etc/neutron/neutron.conf", "/etc/neutron/neutron_ovn_metadata_agent.ini"
    socket = "/var/lib/neutron/kolla/metadata_proxy"
    paths = f"[DEFAULT]\nlog_dir = /var/log/kolla/neutron\nmetadata_proxy_socket = {socket}\n"
    files = {
        main: File(_NOT_OURS + paths + "state_path = /var/lib/neutron/kolla\n", NEUTRON_UID, 0o600),
        own: File(_RIGHT + "auth_ca_cert =\n" + _SOUTHBOUND + _VSWITCH, NEUTRON_UID, 0o600),
        "/etc/neutron/neutron.conf.d/site.conf": File(_NOVA + _WRONG),
        "/usr/local/bin/haproxy": File(WRAPPER, mode=0o755),
    }
    log = f"/var/log/kolla/neutron/{PROGRAM}.log"
    return Deployment(NEUTRON_UID, _flags(main, own), files, socket, log)


def helm(tmp="/tmp"):
    main, own = "/etc/neutron/neutron.conf", "/etc/neutron/ovn_metadata_agent.ini"
    rewritten, logging = f"{tmp}/pod-shared/ovn.ini", "/etc/neutron/logging.conf"
    snippets = "/etc/neutron/neutron.conf.d"
    socket = "/var/lib/neutron/openstack-helm/metadata_proxy"
    paths = f"[DEFAULT]\nlog_config_append = {logging}\nmetadata_proxy_socket = {socket}\n"
    files = {
        main: File(_NOT_OURS + paths + _WRONG, mode=0o444),
        own: File(_NOVA + _RIGHT + "[ovn]\novn_sb_connection = __OVN_SB__\n", mode=0o444),
        f"{snippets}/keystone.conf": File("[keystone_authtoken]\nusername = neutron\n"),
        logging: File(_NEUTRONS_LOGGERS, mode=0o444),
        rewritten: File(_SOUTHBOUND + _VSWITCH, NEUTRON_UID),
    }
    flags = [*_flags(main, own, rewritten), "--config-dir", snippets]
    return Deployment(NEUTRON_UID, flags, files, socket)


def edpm(program=PROGRAM):
    drop_ins = "/etc/neutron.conf.d"
    own = "[agent]\nextensions = metadata\n" * (program == SUCCESSOR)
    files = {
        "/etc/neutron/neutron.conf": File(_NOVA + _WRONG),
        f"{drop_ins}/01-neutron.conf": File(_NOT_OURS + _NOVA),
        f"{drop_ins}/01-rootwrap.conf": File("[DEFAULT]\nuse_syslog = False\nrlimit_nofile = 9\n"),
        f"{drop_ins}/01-{program}.conf": File(_WRONG + "metadata_workers = 2\n" + _VSWITCH + own),
        f"{drop_ins}/05-nova-metadata.conf": File(_RIGHT),
        f"{drop_ins}/10-neutron-metadata.conf": File(_SOUTHBOUND),
        "/usr/local/bin/haproxy": File(WRAPPER, mode=0o755),
    }
    socket = "/var/lib/neutron/metadata_proxy"
    return Deployment(0, [], files, socket, tool_flags=["--config-dir", drop_ins], program=program)


def running(program):
    """Return the check by which edpm-ansible finds its agent."""
    return ["pgrep", "--runstates=R,S,D", "--full", f"(^|[[:space:]/]){program}([[:space:]]|$)"]


def probe(deployment):
    """Return the request of openstack-helm's probe, as the container's user. It prints a status."""
    return f"""setpriv --reuid={deployment.uid} --regid={deployment.uid} --init-groups \
        curl --silent --output /dev/null --write-out '%{{http_code}}' \
        --header 'X-Forwarded-For: 169.254.169.254' --header 'X-Neutron-Router-ID: probe' \
        --unix-socket {deployment.socket} http://localhost/"""


def offer_databases_over_tcp(cloud):
    for database, port in [(cloud.sb, SOUTHBOUND), (cloud.host.ovsdb, VSWITCH)]:
        database.appctl("ovsdb-server/add-remote", f"ptcp:{port}:127.0.0.1")
