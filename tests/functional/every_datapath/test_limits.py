"""One guest cannot hurt another."""

import contextlib

from ovn_metadata.sandbox.machine import wait
from tests.sandbox.nova import Answer

FLOOD = 100  # connections: well above what one guest may hold


def test_a_guest_that_hoards_connections_and_requests_stalls_only_itself(rig):
    greedy, modest = rig.serve(10, 11)
    rig.nova.answers["/never"] = Answer(delay_s=600)
    with contextlib.ExitStack() as held:
        for _ in range(FLOOD):
            with contextlib.suppress(OSError):
                client = held.enter_context(greedy.connect())
                client.sendall(b"GET /never HTTP/1.1\r\nHost: a\r\n\r\n")
        wait(lambda: rig.nova.requests[-1]["path"] == "/never", "the flood to reach Nova")
        assert modest.get().instance == modest.instance
        assert sum(request["path"] == "/never" for request in rig.nova.requests) < FLOOD
