"""Prometheus metrics, read from the agent's and the proxy's status at each scrape.

No label names a guest or a network, so the number of series does not grow with the host.
"""

from __future__ import annotations

import collections
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import prometheus_client
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from ovn_metadata.agent import report
from ovn_metadata.config import State
from ovn_metadata.errors import Error, InputError
from ovn_metadata.proxy.server import Server
from ovn_metadata.system import control, tcp_socket

SERVED_BUCKETS_S = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)
_USUAL_STATUSES = (
    "200",
    "403",
    "404",
    "429",
    "503",
    "504",
)  # from zero, or rate() misses the first


class Metrics:
    """Listens at once, and answers after `start`."""

    def __init__(
        self, address: tuple[str, int], state: State, status: Callable[[], dict[str, Any]]
    ) -> None:
        try:
            self._server = Server(self._answer, [tcp_socket.listen(*address)])
        except Error as error:
            raise InputError(f"[metadata] metrics_listen: {error}") from None
        self._state, self._status = state, status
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

    def start(self) -> None:
        threading.Thread(target=self._server.run, name="metrics", daemon=True).start()

    def served_timer(self, datapath: str) -> Callable[[float], None]:
        return self._served.labels(datapath).observe

    def collect(self) -> Iterator[Metric]:
        yield from _of_agent(self._status())
        try:
            proxy = control.status(self._state.proxy_control)
        except Error:
            proxy = None
        yield GaugeMetricFamily("ovn_metadata_proxy_up", "Whether the proxy answers.", bool(proxy))
        if proxy:
            yield from _of_proxy(proxy)

    def _answer(self, environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        if environ["PATH_INFO"] == "/metrics":
            status, body = "200 OK", prometheus_client.generate_latest(self._registry)
        else:
            status, body = "404 Not Found", b"The metrics are at /metrics.\n"
        kind = "text/plain; version=0.0.4; charset=utf-8"
        start_response(status, [("Content-Type", kind), ("Content-Length", str(len(body)))])
        return [] if environ["REQUEST_METHOD"] == "HEAD" else [body]


def _labelled(family: Any, values: Mapping[Any, float]) -> Metric:
    for labels, value in values.items():
        family.add_metric(labels if isinstance(labels, tuple) else [labels], value)
    metric: Metric = family
    return metric


def _of_agent(status: Mapping[str, Any]) -> Iterator[Metric]:
    attachments = status["sites"]
    guests = [
        (attachment["datapath"], port["state"])
        for attachment in attachments
        for port in attachment["ports"]
        if port["state"] != "unused"  # no guest, and alert rules count every state but served
    ]
    networks = [(attachment["datapath"], attachment["state"]) for attachment in attachments]
    for name, found, states in [
        ("networks", networks, report.ATTACHMENT_STATES),
        ("guests", guests, report.PORT_STATES),
    ]:
        zeros = dict.fromkeys(itertools.product(status["datapaths"], states), 0)
        yield _labelled(
            GaugeMetricFamily(
                f"ovn_metadata_{name}",
                f"The {name} on this host, by state.",
                labels=["datapath", "state"],
            ),
            zeros | collections.Counter(found),
        )
    yield _labelled(
        GaugeMetricFamily(
            "ovn_metadata_connection_up", "Whether a database is connected.", labels=["database"]
        ),
        {name: each["connected"] for name, each in status["connections"].items()},
    )
    yield _labelled(
        CounterMetricFamily(
            "ovn_metadata_repairs", "Times that drift on the host was mended.", labels=["datapath"]
        ),
        status["repairs"],
    )
    yield CounterMetricFamily(
        "ovn_metadata_proxy_restarts", "Times that the proxy ended.", status["proxy"]["restarts"]
    )


def _of_proxy(status: Mapping[str, Any]) -> Iterator[Metric]:
    yield _labelled(
        CounterMetricFamily(
            "ovn_metadata_requests", "Guests' requests, by HTTP status.", labels=["status"]
        ),
        dict.fromkeys(_USUAL_STATUSES, 0) | status["requests"],
    )
    latency = status["backend_latency"]
    bounds = [*(str(float(bound)) for bound in latency["bounds_s"]), "+Inf"]
    yield HistogramMetricFamily(
        "ovn_metadata_backend_latency_seconds",
        "Time that the backend took to answer or fail.",
        list(zip(bounds, itertools.accumulate(latency["counts"]), strict=True)),
        latency["sum_s"],
    )
