"""Starts threads, and sees to it that none ends unnoticed."""

from __future__ import annotations

import logging
import os
import signal
import threading
from collections.abc import Callable
from typing import Any, NoReturn

LOG = logging.getLogger(__name__)

group: Any = None  # in the agent: the ThreadGroup of its oslo.service service


def start(name: str, function: Callable[..., object], *arguments: object) -> None:
    """Run `function` in a thread of its own. A `watcher.Task` serves most needs better."""
    if group:
        group.add_thread(function, *arguments).thread.name = name
    else:
        threading.Thread(target=function, args=arguments, name=name, daemon=True).start()


def end_process_on_failure() -> None:
    """End the process when a thread fails. It would go on, and do only part of its job."""
    threading.excepthook = lambda failure: end_process(failure.exc_value)


def end_process(error: BaseException | None) -> NoReturn:
    try:
        LOG.critical("ending after an internal error", exc_info=error)
        for handler in logging.getLogger().handlers:
            handler.flush()
    finally:
        os._exit(1)


def handle_signals() -> NoReturn:
    """Run signal handlers in the main thread, whichever thread the kernel gave the signal to."""
    woken, waking = os.pipe()
    os.set_blocking(waking, False)
    signal.set_wakeup_fd(waking)
    while True:
        os.read(woken, 64)
