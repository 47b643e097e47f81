"""neutron-server's own API with its OVN driver, unpatched, on an empty database.

python real_neutron.py PORT --config-file FILE
"""

import os
import socketserver
import sys
from wsgiref import simple_server

from oslo_service import backend

backend.init_backend(backend.BackendType.THREADING)  # before the rest of Neutron is imported

from neutron import server  # noqa: E402
from neutron.db.migration.models import head  # noqa: E402
from neutron.server import api  # noqa: E402
from neutron_lib.db import api as database  # noqa: E402


class Server(socketserver.ThreadingMixIn, simple_server.WSGIServer):
    daemon_threads = True


def application():
    head.get_metadata().create_all(database.get_context_manager().writer.get_engine())
    return api.api_server()


if __name__ == "__main__":
    port = int(sys.argv.pop(1))
    os.environ["ASGI_WORKERS"] = "1"  # how it learns their number without uWSGI
    booted = server.boot_server(application, prog="neutron-api")
    simple_server.make_server("127.0.0.1", port, booted, Server).serve_forever()
