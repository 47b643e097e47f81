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


class Setup:
    """The two files, and `advice` on what to add to those that are the operator's already."""

    def __init__(self, root: Path, key_files: Sequence[str]) -> None:
        self.advice: list[str] = []
        self._root, self._instance_dir = root, layout.INSTANCES
        keys = list(dict.fromkeys(key for path in key_files for key in _keys_in(path)))
        self.config, self.profile = self._config(), self._profile(keys)

    def _config(self) -> layout.File:
        text, there = layout.source(layout.LIBVIRT_CONFIG), layout.below(self._root, layout.CONFIG)
        if there.exists() and not layout.is_ours(self._root, layout.CONFIG):
            config = reading.load(["--config-file", str(there)])
            self._instance_dir = config.instance_dir
            if not ("tap" in config.datapaths and config.backend == "local" and config.libvirt_uri):
                lines = re.findall(r"^[^#\n].*", text[text.index("[metadata]") :], re.MULTILINE)
                self._advise(layout.CONFIG, lines)
        return layout.File(layout.CONFIG, text.encode(), 0o640)

    def _profile(self, keys: list[str]) -> layout.File:
        def lines(keys: list[str], reports: bool) -> list[str]:
            listed = [f"  {line}" for key in keys for line in rendering.item(key)]
            return ["public_keys:"] * bool(keys) + listed + ["report_boot: true"] * reports

        path = self._instance_dir / instance_file.PROFILES / "default.yaml"
        for other in map(path.with_suffix, (".yaml", ".yml", ".json")):
            with contextlib.suppress(FileNotFoundError):
                text = layout.below(self._root, other).read_text("utf-8", "replace")
                missing = [key for key in keys if ssh_keys.checked(key).split()[1] not in text]
                self._advise(path := other, lines(missing, "report_boot" not in text))
                break
        head = ["# What every guest gets, unless another profile or its own file says otherwise."]
        content = [*head, f"format: {instance_file.FORMAT}", *lines(keys, True), ""]
        return layout.File(path, "\n".join(content).encode(), 0o640)

    def _advise(self, path: Path, lines: list[str]) -> None:
        if lines:
            self.advice.append("\n    ".join([f"{path} is yours, so add this to it:", *lines]))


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
