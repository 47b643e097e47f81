"""The paths that a first boot reads, as Nova lays them out and cloud-init walks them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import webob

from ovn_metadata.proxy.memory import SMALL_BYTES

VERSIONS = "/openstack"  # cloud-init's probe, which it gives one try of 10 s
META_DATA, USER_DATA, NETWORK_DATA = "meta_data.json", "user_data", "network_data.json"

# What cloud-init does, by its version.
_RETRIES_A_503_SINCE = (24, 4, 1)  # to its probe, without end
_READS_ALL_SINCE = (21, 1)
_NEWEST_VERSION = "2018-08-27"
_ALL = (META_DATA, USER_DATA, NETWORK_DATA, "vendor_data.json", "vendor_data2.json")
_EC2 = "/latest/meta-data/"

_STANDARD = re.compile(
    rf"/openstack(/|/[\w-]{{1,20}}/({'|'.join(map(re.escape, _ALL))}))?", re.ASCII
)
_FURTHER = re.compile(rf"(/openstack/content/|{_EC2})[\w/-]{{0,200}}", re.ASCII)
_VERSION_LIST = re.compile(rb"(\d{4}-\d\d-\d\d\n){0,100}latest\n?")
_CLOUD_INIT = re.compile(r"Cloud-Init/(\d{1,4})\.(\d{1,4})(?:\.(\d{1,4}))?", re.ASCII)


def is_standard(target: str) -> bool:
    """Return whether it is the list of versions, or one of a version's five documents."""
    return bool(_STANDARD.fullmatch(target))


def is_read_at_boot(target: str) -> bool:
    return is_standard(target) or bool(_FURTHER.fullmatch(target))


def is_probe(target: str) -> bool:
    return target in (VERSIONS, VERSIONS + "/")


def needs_signature(environ: Mapping[str, Any]) -> bool:
    """Return whether Nova is sure to check who asks. It gives its root, however spelt, to all."""
    return bool(environ["PATH_INFO"].strip("/")) and "/." not in environ["PATH_INFO"]


def versions_in(response: webob.Response | None) -> bytes:
    """Return its body if that holds versions alone, and so nothing of any instance."""
    return body if _VERSION_LIST.fullmatch(body := _small_body(response)) else b""


def version_list(body: bytes = b"") -> webob.Response:
    """Return an answer to a probe; by default, one that is true of every backend."""
    return webob.Response(body or b"latest", content_type="text/plain")


def _small_body(response: webob.Response | None) -> bytes:
    parts = response.app_iter if response and response.status_code == 200 else ()
    return b"".join(parts) if sum(map(len, parts)) <= SMALL_BYTES else b""


def cloud_init(environ: Mapping[str, Any]) -> tuple[int, ...]:
    """Return the version of the cloud-init that is asking; nothing for any other client."""
    found = _CLOUD_INIT.match(environ.get("HTTP_USER_AGENT", ""))
    return tuple(map(int, found.groups("0"))) if found else ()


def takes_interim_replies(environ: Mapping[str, Any]) -> bool:
    """Return whether `100 Continue` is known to make the client wait. A probe's time is fixed."""
    return (
        (environ["REQUEST_METHOD"], environ["SERVER_PROTOCOL"]) == ("GET", "HTTP/1.1")
        and bool(cloud_init(environ))
        and not is_probe(environ["REQUEST_URI"])
    )


def waits_on_503(client: tuple[int, ...]) -> bool:
    """Return whether that version of cloud-init repeats its probe for as long as it gets 503."""
    return client >= _RETRIES_A_503_SINCE


def retries_without_end(environ: Mapping[str, Any]) -> bool:
    """Return whether it is a boot that waits for the backend by itself, so needs no stand-in."""
    if is_probe(environ["REQUEST_URI"]) and waits_on_503(cloud_init(environ)):
        return True
    return bool(environ.get("HTTP_USER_AGENT", "").startswith("Ignition/"))


def beside(target: str, *names: str) -> list[str]:
    """Return the paths of those documents in the folder of `target`."""
    return [f"{target.rpartition('/')[0]}/{name}" for name in names]


def read_next(client: tuple[int, ...], target: str, response: webob.Response | None) -> list[str]:
    """Return what that version of cloud-init is sure to ask for, once it has this response."""
    if client < _READS_ALL_SINCE or not response or response.status_code != 200:
        return []
    body = _small_body(response)
    if is_probe(target) and _NEWEST_VERSION.encode() in body.split():
        target = f"{VERSIONS}/{_NEWEST_VERSION}/{META_DATA}"
    if target.endswith("/" + META_DATA):
        return [*beside(target, *_ALL), _EC2]
    if not (target.startswith(_EC2) and target.endswith("/")):
        return []
    # A key is listed as 0=name. Directories come first, since more hangs on them.
    names = re.sub(r"(?m)^(\d+)=.*", r"\1/openssh-key", body.decode("latin-1")).split()
    names.sort(key=lambda name: not name.endswith("/"))
    return [target + name for name in names if _FURTHER.fullmatch(target + name)]
