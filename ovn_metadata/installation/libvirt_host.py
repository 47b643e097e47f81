"""What `install --libvirt` adds: a config that follows libvirt, and a profile for every guest."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence
from pathlib import Path

from ovn_metadata.config import reading
from ovn_metadata.errors import InputError
from ovn_metadata.installation import layout
from ovn_metadata.store.editing import rendering
from ovn_metadata.store.format import encoding, instance_file, ssh_keys


def files(root: Path, key_files: Sequence[str]) -> tuple[layout.File, layout.File, list[str]]:
    """Return the config, the profile, and what to add to those that are the operator's already."""
    keys = list(dict.fromkeys(key for path in key_files for key in _keys_in(path)))
    text, there = layout.source(layout.LIBVIRT_CONFIG), layout.below(root, layout.CONFIG)
    instance_dir, lacking = layout.INSTANCES, {}
    if there.exists() and not layout.is_ours(root, layout.CONFIG):
        config = reading.load(["--config-file", str(there)])
        instance_dir = config.instance_dir
        if not ("tap" in config.datapaths and config.backend == "local" and config.libvirt_uri):
            lacking[layout.CONFIG] = re.findall(r"(?m)^[^#\n].*", text[text.index("[metadata]") :])
    path = instance_dir / instance_file.PROFILES / "default.yaml"
    for other in map(path.with_suffix, (".yaml", ".yml", ".json")):
        with contextlib.suppress(FileNotFoundError):
            theirs = layout.below(root, other).read_text("utf-8", "replace")
            missing = [key for key in keys if ssh_keys.checked(key).split()[1] not in theirs]
            path, lacking[other] = other, _profile(missing, "report_boot" not in theirs)
            break
    head = "# What every guest gets, unless another profile or its own file says otherwise."
    profile = "\n".join([head, f"format: {instance_file.FORMAT}", *_profile(keys, True), ""])
    advice = [
        "\n    ".join([f"{file} is yours, so add this to it:", *lines])
        for file, lines in lacking.items()
        if lines
    ]
    return layout.File(layout.CONFIG, text.encode()), layout.File(path, profile.encode()), advice


def _profile(keys: list[str], reports: bool) -> list[str]:
    listed = [f"  {line}" for key in keys for line in rendering.item(key)]
    return ["public_keys:"] * bool(keys) + listed + ["report_boot: true"] * reports


def _keys_in(path: str) -> Sequence[str]:
    try:
        with open(path, "rb") as file:  # may be a pipe
            content = file.read(instance_file.MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(encoding.unreadable(path, error)) from None
    keys = ssh_keys.in_file(content, path) if len(content) <= instance_file.MAX_FILE_BYTES else []
    if not keys or not all(map(ssh_keys.checked, keys)):
        raise InputError(f"{path}: not SSH public keys; name a file such as id_ed25519.pub")
    return keys
