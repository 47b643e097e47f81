"""Requests that go on in the background while a test does something to the agent."""

import threading

from ovn_metadata.sandbox.machine import wait


class SteadyRequests:
    """In its `with` block a guest asks 20 times a second, and each answer must be its own."""

    def __init__(self, guest, **options):
        self.guest, self.replies = guest, []
        self._options, self._stop = options, threading.Event()
        self._thread = threading.Thread(target=self._ask, daemon=True)

    def _ask(self):
        while not self._stop.wait(0.05):
            self.replies.append(self.guest.get(**self._options))

    def wait_for_more(self, count=2):
        """Wait until a request that has not yet begun is over."""
        target = len(self.replies) + count
        wait(lambda: len(self.replies) >= target, "more replies", 90)

    def __enter__(self):
        self._thread.start()
        self.wait_for_more(1)
        return self

    def __exit__(self, failure, *_):
        try:
            if not failure:
                self.wait_for_more()
        finally:
            self._stop.set()
        if not failure:
            self._thread.join()
            wrong = [reply for reply in self.replies if reply.instance != self.guest.instance]
            assert not wrong, f"{len(wrong)} of {len(self.replies)} requests failed: {wrong[:3]}"
