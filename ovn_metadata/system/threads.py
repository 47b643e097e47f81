"""No thread ends unnoticed."""

from __future__ import annotations

import logging
import os
import threading

LOG = logging.getLogger(__name__)


def end_process_on_failure() -> None:
    """Without one of its threads a process would go on, and do only part of its job."""

    def crash(failure: threading.ExceptHookArgs) -> None:
        try:
            LOG.critical("ending after an internal error", exc_info=failure.exc_value)
            for handler in logging.getLogger().handlers:
                handler.flush()
        finally:
            os._exit(1)

    threading.excepthook = crash
