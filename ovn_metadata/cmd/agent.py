"""ovn-metadata-agent: the service, in the foreground."""

from __future__ import annotations

import signal
import sys
from collections.abc import Sequence

from ovn_metadata.errors import Error


def main(argv: Sequence[str] | None = None) -> int:
    # Before the slow imports: it would end us now, and stays pending until we can follow it.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    from ovn_metadata.agent import service

    try:
        agent = service.prepare(sys.argv[1:] if argv is None else argv)
    except (Error, OSError) as error:
        print(f"ovn-metadata-agent: {error}", file=sys.stderr)
        # After status 2 the unit does not try again, so that is for a config that cannot work.
        return error.exit_status if isinstance(error, Error) else 1
    agent.run()
    return 0


if __name__ == "__main__":
    sys.exit(main())
