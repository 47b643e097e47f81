"""What a guest may say when it reports the end of its first boot."""

from __future__ import annotations

import contextlib
import ipaddress
import time
from urllib.parse import parse_qsl

from ovn_metadata.errors import InputError
from ovn_metadata.store.format import ssh_keys
from ovn_metadata.store.records import Boot

PATH = "/ovn-metadata/boot"
MAX_BYTES = 16 * 1024  # three keys need about 1 KiB; an RSA key of 16,384 bits has 3 KiB
MAX_FIELDS = 32

_TYPES = {
    "pub_key_ed25519": "ssh-ed25519",
    "pub_key_ecdsa": "ecdsa-sha2-",
    "pub_key_rsa": "ssh-rsa",
}


def parse(body: bytes, address: str, is_confirmed: bool = False) -> Boot:
    """Read the form, which is phone_home's. Only its keys are kept: its names prove nothing."""
    if len(body) > MAX_BYTES:
        raise InputError(f"The report is larger than {MAX_BYTES} bytes.")
    try:
        fields = parse_qsl(body.decode(), strict_parsing=True, max_num_fields=MAX_FIELDS)
    except ValueError:
        fields = []
    if not (form := dict(fields)).keys() & {"instance_id", "hostname", "fqdn", *_TYPES}:
        raise InputError("The report is not the form that cloud-init's phone_home sends.")
    keys = []
    for name, type in _TYPES.items():
        if (text := form.get(name, "").strip()) not in ("", "N/A"):
            key = ssh_keys.checked(text)
            is_typed = text.startswith(type) and key.startswith(type)
            if not is_typed or "-cert-" in key or "\n" in text:
                raise InputError(f"{name} is not one public key of that type.")
            keys.append(key)
    source = ""
    with contextlib.suppress(ValueError):  # under `serve`, it comes from a header
        source = str(ipaddress.ip_address(address.partition("%")[0]))
    return Boot(time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()), source, keys, is_confirmed)
