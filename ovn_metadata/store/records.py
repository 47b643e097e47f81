"""What guests post: a password and a boot report, each in one small file for each instance.

A record belongs to the domain that posted it. It stands for as long as the guest stays plugged in,
so that no later program in the guest can replace it. After a new plug the guest may have been
rebuilt, and its first post takes the old one's place.
"""

from __future__ import annotations

import base64
import contextlib
import json
import os
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ovn_metadata.errors import Error
from ovn_metadata.store.format import encoding
from ovn_metadata.store.instance import Instance
from ovn_metadata.system import files

FORMAT = 1
MAX_PASSWORD_BYTES = 1020  # Nova's limit
# A domain that libvirt no longer has may come back: a transient one that was stopped, or one that
# was migrated or defined again. A password cannot be had a second time.
KEEP_AFTER_DOMAIN_S = 7 * 86400
MAX_FILE_BYTES = 2**20
MAX_GUESTS = 10_000  # whose last request is remembered

_PASSWORD, _BOOT, _CLIENT = _FILES = ("passwords/{}.json", "boots/{}.json", "boots/{}.client")


class Boot(NamedTuple):
    """A guest's report that its first boot has ended."""

    time: str
    address: str  # that the request came from; may be empty
    host_keys: list[str]  # each a type and base64
    is_confirmed: bool = False  # the guest's port has that address; else the guest chose it
    shared_with: tuple[str, ...] = ()  # other instances that last asked from that address


class _Record(NamedTuple):
    value: Any  # a password, a Boot or a client's name
    stored: dict[str, Any]
    plug: str
    domain: str
    domain_id: str


class Records:
    """The records below one directory, which may be relative. Safe among threads.

    A `plug` tells one attachment of a guest's NIC from every other, and is "" if it is not known.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._lock = threading.Lock()
        self._addresses: dict[str, str] = {}  # of each instance's last request, by id

    def note_request(self, instance: Instance, plug: str, address: str, client: str = "") -> None:
        """Remember a request's address, to notice two guests with one, and its client.

        `client` names a program that never reports a boot. It is kept until the next plug.
        """
        with self._lock:
            self._addresses.pop(instance.id, None)  # so that the longest silent is first
            self._addresses[instance.id] = address
            if len(self._addresses) > MAX_GUESTS:
                del self._addresses[next(iter(self._addresses))]
        with contextlib.suppress(Error, OSError):  # only a hint, which must cost no answer
            if instance.report_boot and client:
                self._post(_CLIENT, instance, plug, {"client": client})
            elif instance.report_boot and (old := self._of(_CLIENT, instance)) and old.plug != plug:
                self._path(_CLIENT, instance.id).unlink()

    def client(self, instance: Instance) -> str:
        """Return the client that `note_request` was told of, or ""."""
        record = self._of(_CLIENT, instance)
        return str(record.value) if record else ""

    def password(self, instance: Instance, plug: str = "") -> bytes:
        """Return the password, or b"". That of another plug is hidden from the guest.

        cloudbase-init does not post a password while it can read one.
        """
        record = self._of(_PASSWORD, instance)
        is_current = record and (not plug or record.plug in ("", plug))
        return record.value if record and is_current else b""

    def post_password(self, instance: Instance, plug: str, password: bytes) -> bool:
        """Return whether `password` is now the one in force."""
        content = {"password_base64": base64.b64encode(password).decode()}
        return self._post(_PASSWORD, instance, plug, content) in (None, password)

    def boot(self, instance: Instance) -> Boot | None:
        record = self._of(_BOOT, instance)
        return record.value if record else None

    def post_boot(self, instance: Instance, plug: str, boot: Boot) -> bool:
        """Return whether the host keys of `boot` are now the ones in force."""
        with self._lock:
            others = [id for id, at in self._addresses.items() if at == boot.address]
        content = {**boot._asdict(), "shared_with": [id for id in others if id != instance.id]}
        return (self._post(_BOOT, instance, plug, content) or boot).host_keys == boot.host_keys

    def paths(self, id: str) -> list[Path]:
        """Return where an instance's records are, if it has any."""
        return [self._path(kind, id) for kind in _FILES] if id else []

    def domains(self) -> dict[str, str]:
        """Return the ids that have a record, each with the name of its domain, or ""."""
        return {path.stem: record.domain if record else "" for path, record in self._all()}

    def prune(self, domains: Mapping[str, str]) -> None:
        """Remove what deleted domains left. `domains` has all of libvirt's names, by UUID."""
        now, uuids = time.time(), {name: id for id, name in domains.items()}
        for path, record in self._all():
            if not (record and record.domain):
                continue
            stored, since = dict(record.stored), record.stored.get("missing_since", now)
            if (record.domain_id or path.stem) in domains:
                stored.pop("missing_since", None)
            elif record.domain in uuids and not record.domain_id:
                # Release 1 wrote only the domain's name, which the next domain may have too.
                stored["domain_id"] = uuids[record.domain]
            elif record.domain in uuids or now - since >= KEEP_AFTER_DOMAIN_S:
                path.unlink(missing_ok=True)
            else:  # in the record, so that the week outlasts a restart
                stored["missing_since"] = min(since, now)
            if stored != record.stored:
                files.replace(path, json.dumps(stored).encode(), durable=True)

    def _path(self, kind: str, id: str) -> Path:
        return self._directory / kind.format(id)  # an instance file's id is safe in a path

    def _all(self) -> Iterator[tuple[Path, _Record | None]]:
        for path in [path for kind in _FILES for path in self._directory.glob(kind.format("*"))]:
            try:
                yield path, _read(path)
            except Error:
                yield path, None

    def _of(self, kind: str, instance: Instance) -> _Record | None:
        record = _read(self._path(kind, instance.id))
        if record and instance.domain_id and record.domain_id not in ("", instance.domain_id):
            return None
        return record

    def _post(self, kind: str, instance: Instance, plug: str, content: dict[str, Any]) -> Any:
        """Write a record and return None; but if this plug has one already, return its value."""
        stored = {"format": FORMAT, "plug": plug, **content}
        if instance.domain_id:
            stored.update(domain=instance.domain, domain_id=instance.domain_id)
        with self._lock:
            if (old := self._of(kind, instance)) and old.plug == plug:
                return old.value
            files.replace(self._path(kind, instance.id), json.dumps(stored).encode(), durable=True)
        return None


def _read(path: Path) -> _Record | None:
    """Read a record. Earlier releases wrote the same format with fewer keys."""
    is_password = path.parent.name == "passwords"
    try:
        # The proxy can write here, and must not have root follow a link or wait for a pipe.
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            stored = json.loads(file.read(MAX_FILE_BYTES))
        if stored["format"] == FORMAT and stored.get("missing_since", 0) >= 0:
            if is_password:
                value: Any = base64.b64decode(stored["password_base64"], validate=True)
            elif not (value := stored.get("client")):
                value = Boot(**{key: stored[key] for key in Boot._fields if key in stored})
            owner = (str(stored.get(key, "")) for key in ["plug", "domain", "domain_id"])
            return _Record(value, stored, *owner)
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    except OSError as error:
        raise Error(encoding.unreadable(str(path), error)) from None
    what = "password file" if is_password else "boot report"
    raise Error(f"{path}: not a {what} of format {FORMAT}; remove it to start afresh")
