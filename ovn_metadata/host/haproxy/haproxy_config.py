"""haproxy's configuration. What differs between two starts comes from the environment."""

from __future__ import annotations

from ovn_metadata.config import Config
from ovn_metadata.http import wire
from ovn_metadata.model import METADATA_IPV4, METADATA_IPV6

CONNECTIONS_PER_GUEST = 64
CONNECTIONS_OF_STRANGERS = 256
CONNECTIONS_PER_NETWORK = 1024
CONNECTIONS_SHARED = 8192
PROBE_ADDRESS = "127.0.0.1"  # only a process inside the namespace can reach it
ADMIN_SOCKET = "admin-"  # and the config's digest; abstract, so the same holds for it
KNOWN_GUESTS = "/dev/null"  # names an ACL that starts empty, and is filled through that socket

# A guest without port security can invent addresses, so all unknown ones have one share.
_NETWORK_ADMISSION = f"""\
    acl ours dst {METADATA_IPV4} {METADATA_IPV6} {PROBE_ADDRESS}
    acl known src -f {KNOWN_GUESTS}
    acl known dst {PROBE_ADDRESS}
    tcp-request connection reject unless ours
    tcp-request connection track-sc1 ipv6(::) unless known
    tcp-request connection reject if {{ sc1_conn_cur gt {CONNECTIONS_OF_STRANGERS} }}
"""


def render(config: Config, scope: str, *, shared: bool) -> str:
    """Return the text for one network's haproxy, or for one that all ports of a datapath share.

    Behind a shared one, the datapath has swapped the addresses: the source is an address of ours
    that stands for the port, and the destination is the one that the guest used as its source.
    """
    timeouts = config.timeouts
    proxy = f'"unix@${{SHARED_DIRECTORY}}/{config.state.proxy_socket.name}"'
    is_probe = f"{{ {'src' if shared else 'dst'} {PROBE_ADDRESS} }}"
    guest_address = (
        f"set-header {wire.GUEST_ADDRESS} %[dst]" if shared else f"del-header {wire.GUEST_ADDRESS}"
    )
    return f"""\
# Written by ovn-metadata-agent.
global
    nbthread 1
    maxconn {CONNECTIONS_SHARED if shared else CONNECTIONS_PER_NETWORK}
    no strict-limits
    stats socket "abns@{ADMIN_SOCKET}${{HAPROXY_LOCALPEER}}" level admin
    hard-stop-after {timeouts.server}s
.if version_atleast(2.6)
.if feature(OPENSSL)
    # Or it loads the system's CAs, for a client that we never use: most of its start-up time.
    httpclient.ssl.verify none
.endif
.endif

# We resolve no name. But haproxy would make this section itself, and wake for it every second.
resolvers default
    nameserver unused {PROBE_ADDRESS}:53
    timeout resolve 1d

defaults
    timeout connect {timeouts.connect}s
    timeout client {timeouts.client}s
    timeout server {timeouts.server}s
    # Since 3.3 it would drop the request of a client that has closed its sending side, as nc does.
    no option abortonclose

listen metadata
    mode http
    bind "fd@${{LISTENER_IPV4}}"
.if defined(LISTENER_IPV6)
    bind "fd@${{LISTENER_IPV6}}"
.endif
    timeout http-request {timeouts.http_request}s
    timeout http-keep-alive {timeouts.http_keep_alive}s
    stick-table type ipv6 size 128k expire 10s store conn_cur
{"" if shared else _NETWORK_ADMISSION}\
    tcp-request connection track-sc0 src
    tcp-request connection reject if {{ sc0_conn_cur gt {CONNECTIONS_PER_GUEST} }}
    option http-buffer-request
    http-request return status 204 if {is_probe}
    http-request deny deny_status 413 if {{ req.body_size gt {wire.MAX_BODY_BYTES} }}
    http-request set-header {wire.SCOPE} {scope}
    http-request add-header {wire.SOURCE} %[src]
    http-request {guest_address}

    # The proxy may ask for the connection to be closed without a reply.
    errorfile 410 /dev/null
    http-response deny deny_status 410 if {{ res.hdr({wire.HANG_UP}) -m found }}
    http-response set-tos {wire.LAST_HOP_TOS} if {{ res.hdr({wire.LAST_HOP}) -m found }}
    http-response del-header {wire.LAST_HOP}

    # Hold a request while the proxy restarts. Only one that is safe to repeat is sent again.
    retries 200
    retry-on conn-failure empty-response
    option redispatch 1
    balance first
    http-reuse always
    http-request disable-l7-retry unless METH_GET
    server proxy {proxy} pool-max-conn 16
    server later "abns@later-${{HAPROXY_LOCALPEER}}" pool-max-conn 0

# A refused UNIX socket fails at once, and would use up the retries: this is the pause between.
listen later
    mode tcp
    bind "abns@later-${{HAPROXY_LOCALPEER}}"
    retries 0
    tcp-request inspect-delay 250ms
    tcp-request content accept if WAIT_END
    server proxy {proxy}
"""
