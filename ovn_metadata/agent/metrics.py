"""Prometheus metrics, read from the agent's and the proxy's status at each scrape.

No label names a guest or a network, so the number of series does not grow with the host.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

import prometheus_client
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

import ovn_metadata
from ovn_metadata.agent import report
from ovn_metadata.config import Config
from ovn_metadata.errors import Error
from ovn_metadata.http import tcp_socket
from ovn_metadata.http.server import Server
from ovn_metadata.system import conditions, control

SERVED_BUCKETS_S = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)
# They count from zero, or rate() would miss the first.
_USUAL_STATUSES = ("200", "403", "404", "429", "503", "504")
RETRY_S = 1

# By name: where the number is in the proxy's status, and its meaning. One that is absent there
# belongs to a feature that is off.
_OF_PROXY = {
    "boots_waiting": ("boots", "waiting", "Booting guests that wait for a failing backend."),
    "boots_held_total": ("boots", "held", "Boots that were kept waiting."),
    "boots_given_up_total": ("boots", "given_up", "Boots that waited in vain."),
    "stale_answers_total": ("stale", "served", "Last good answers given in the backend's place."),
    "backend_requests": ("queue", "busy", "Requests that are at the backend."),
    "backend_queue": ("queue", "waiting", "Requests that wait for their turn at the backend."),
}


class Metrics:
    def __init__(self, status: Callable[[], report.Status], config: Callable[[], Config]) -> None:
        self._status, self._config = status, config
        self._registry = prometheus_client.CollectorRegistry()
        self._served = prometheus_client.Histogram(
            "ovn_metadata_binding_to_served_seconds",
            "Time from learning of a port until it is served.",
            ["datapath"],
            buckets=SERVED_BUCKETS_S,
            registry=self._registry,
        )
        prometheus_client.ProcessCollector(registry=self._registry)
        self._registry.register(self)

    def served_timer(self, datapath: str) -> Callable[[float], None]:
        return self._served.labels(datapath).observe

    def serve(self, address: tuple[str, int]) -> NoReturn:
        """Answer scrapes. The address may not be up yet, and no guest is to wait for that."""
        while True:
            try:
                listener = tcp_socket.listen(*address)
            except Error as error:
                conditions.set("metrics_address", f"[metadata] metrics_listen: {error}")
                time.sleep(RETRY_S)
            else:
                conditions.clear("metrics_address")
                Server(self._answer, [listener]).run()

    def collect(self) -> Iterator[Metric]:
        config, troubles = self._config(), []
        yield _family(
            "build_info", "The agent's version.", {ovn_metadata.__version__: 1}, "version"
        )
        try:
            yield from _of_agent(self._status())
        except Error:
            troubles.append({"kind": "loop_stalled"})
        try:
            proxy = control.status(config.state.proxy_control)
        except Error:
            proxy = {}
        yield _family("proxy_up", "Whether the proxy answers.", {(): bool(proxy)})
        if proxy:
            yield from _of_proxy(proxy)
        troubles += conditions.status() + proxy.get("conditions", [])
        kinds = collections.Counter(each["kind"] for each in troubles)
        yield _family("conditions", "What is wrong at the moment.", kinds, "kind")
        yield _family(
            "certificate_expiry_timestamp_seconds",
            "When the certificate in an option's file expires.",
            dict(_expiries(config)),
            "option",
        )

    def _answer(self, environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        if environ["PATH_INFO"] == "/metrics":
            status, body = "200 OK", prometheus_client.generate_latest(self._registry)
        else:
            status, body = "404 Not Found", b"The metrics are at /metrics.\n"
        kind = "text/plain; version=0.0.4; charset=utf-8"
        start_response(status, [("Content-Type", kind), ("Content-Length", str(len(body)))])
        return [] if environ["REQUEST_METHOD"] == "HEAD" else [body]


def _family(name: str, meaning: str, values: Mapping[Any, float], *labels: str) -> Metric:
    """`values` is by the value of the one label, or by a tuple of them."""
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"ovn_metadata_{name}", meaning, labels=labels)
    for key, value in values.items():
        family.add_metric(key if isinstance(key, tuple) else [key], value)
    return family


def _expiries(config: Config) -> Iterator[tuple[str, float]]:
    """A chain ends with its first certificate to expire, and a list of CAs with its last."""
    for option, path in config.tls_files().items():
        if option.endswith("_key"):
            continue
        from cryptography import x509  # 10 MiB, which a host without TLS does not need

        with contextlib.suppress(OSError, ValueError):  # a condition says what is wrong with it
            files = Path(path).glob("*.0") if Path(path).is_dir() else [Path(path)]
            certificates = x509.load_pem_x509_certificates(b"\n".join(map(Path.read_bytes, files)))
            times = [each.not_valid_after_utc.timestamp() for each in certificates]
            name = option.removeprefix("[DEFAULT] ").removeprefix("[ovn] ").replace("] ", "_")
            yield name.lstrip("["), max(times) if option.endswith("ca_cert") else min(times)


def _of_agent(status: report.Status) -> Iterator[Metric]:
    networks = [(each.datapath, each.state) for each in status.attachments]
    guests = [
        (attachment.datapath, port.state)
        for attachment in status.attachments
        for port in attachment.ports
        if port.state != "unused"  # no guest, and alert rules count every state but served
    ]
    for name, found, states in [
        ("networks", networks, report.ATTACHMENT_STATES),
        ("guests", guests, report.PORT_STATES),
    ]:
        zeros = dict.fromkeys(itertools.product(status.datapaths, states), 0)
        counts = zeros | collections.Counter(found)
        yield _family(name, f"The {name} on this host, by state.", counts, "datapath", "state")
    connected = {name: each.connected for name, each in status.connections.items()}
    yield _family("connection_up", "Whether a database is connected.", connected, "database")
    southbound = status.connections.get("southbound")
    in_use = {southbound.server: 1} if southbound and southbound.server else {}
    yield _family("southbound_server_info", "The southbound server in use.", in_use, "server")
    yield _family("repairs_total", "Times that drift was repaired.", status.repairs, "datapath")
    for name, meaning, value in [
        ("proxy_restarts_total", "Times that the proxy was replaced.", status.proxy.restarts),
        ("helper_restarts_total", "Times that the helper was replaced.", status.helper.restarts),
        ("log_lines_dropped_total", "Log lines that could not be written.", status.log["dropped"]),
    ]:
        yield _family(name, meaning, {(): value})


def _of_proxy(status: Mapping[str, Any]) -> Iterator[Metric]:
    for name, (part, key, meaning) in _OF_PROXY.items():
        if part in status:
            value = status[part][key]
            yield _family(name, meaning, {(): len(value) if isinstance(value, list) else value})
    yield _family(
        "backend_failing",
        "Whether the backend has failed, and given no good answer since.",
        {(): bool(status["backend"].get("failing_since"))},
    )
    signature = status.get("signature")
    yield _family(
        "signature_accepted",
        "Whether Nova accepts our signature. Absent until Nova has said.",
        {(): signature == "accepted"} if signature in ("accepted", "refused") else {},
    )
    requests = dict.fromkeys(_USUAL_STATUSES, 0) | status["requests"]
    yield _family("requests_total", "Guests' requests, by HTTP status.", requests, "status")
    latency = status["backend_latency"]
    bounds = [*(str(float(bound)) for bound in latency["bounds_s"]), "+Inf"]
    yield HistogramMetricFamily(
        "ovn_metadata_backend_latency_seconds",
        "Time that the backend took to answer or fail.",
        list(zip(bounds, itertools.accumulate(latency["counts"]), strict=True)),
        latency["sum_s"],
    )
