"""Prometheus metrics, read from the agent's and the proxy's status at each scrape.

No label names a guest or a network, so the number of series does not grow with the host.
"""

from __future__ import annotations

import collections
import itertools
import threading
import time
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
from ovn_metadata.errors import Error
from ovn_metadata.http.server import Server
from ovn_metadata.system import conditions, control, tcp_socket

SERVED_BUCKETS_S = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)
# They count from zero, or rate() would miss the first.
_USUAL_STATUSES = ("200", "403", "404", "429", "503", "504")
RETRY_S = 1

# By name: where the number is in a process's status, and its meaning. One that is absent there
# belongs to a feature that is off.
_OF_AGENT = {
    "proxy_restarts_total": ("proxy", "restarts", "Times that the proxy was replaced."),
    "helper_restarts_total": ("helper", "restarts", "Times that the helper was replaced."),
    "log_lines_dropped_total": ("log", "dropped", "Log lines that could not be written."),
}
_OF_PROXY = {
    "boots_waiting": ("boots", "waiting", "Booting guests that wait for a failing backend."),
    "boots_held_total": ("boots", "held", "Boots that were kept waiting."),
    "boots_given_up_total": ("boots", "given_up", "Boots that waited in vain."),
    "stale_answers_total": ("stale", "served", "Last good answers given in the backend's place."),
    "backend_requests": ("queue", "busy", "Requests that are at the backend."),
    "backend_queue": ("queue", "waiting", "Requests that wait for their turn at the backend."),
}


class Metrics:
    def __init__(
        self, address: tuple[str, int], state: State, status: Callable[[], dict[str, Any]]
    ) -> None:
        self._address, self._state, self._status = address, state, status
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
        threading.Thread(target=self._serve, name="metrics", daemon=True).start()

    def served_timer(self, datapath: str) -> Callable[[float], None]:
        return self._served.labels(datapath).observe

    def _serve(self) -> None:
        """The address may not be up yet, and no guest is to wait for that."""
        while True:
            try:
                listener = tcp_socket.listen(*self._address)
            except Error as error:
                conditions.set("metrics_address", f"[metadata] metrics_listen: {error}")
                time.sleep(RETRY_S)
            else:
                conditions.clear("metrics_address")
                Server(self._answer, [listener]).run()

    def collect(self) -> Iterator[Metric]:
        try:
            agent = self._status()
        except Error:
            troubles = [*conditions.status(), {"kind": "loop_stalled"}]
        else:
            troubles = conditions.status()
            yield from _of_agent(agent)
        try:
            proxy = control.status(self._state.proxy_control)
        except Error:
            proxy = {}
        yield GaugeMetricFamily("ovn_metadata_proxy_up", "Whether the proxy answers.", bool(proxy))
        if proxy:
            yield from _of_proxy(proxy)
        yield _labelled(
            GaugeMetricFamily(
                "ovn_metadata_conditions", "What is wrong at the moment.", labels=["kind"]
            ),
            collections.Counter(each["kind"] for each in troubles + proxy.get("conditions", [])),
        )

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


def _numbers(
    status: Mapping[str, Any], described: Mapping[str, tuple[str, str, str]]
) -> Iterator[Metric]:
    for name, (part, key, meaning) in described.items():
        if part in status:
            value = status[part][key]
            family = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            yield family(
                f"ovn_metadata_{name}", meaning, len(value) if isinstance(value, list) else value
            )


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
    yield from _numbers(status, _OF_AGENT)


def _of_proxy(status: Mapping[str, Any]) -> Iterator[Metric]:
    yield from _numbers(status, _OF_PROXY)
    yield GaugeMetricFamily(
        "ovn_metadata_backend_failing",
        "Whether the backend has failed, and given no good answer since.",
        bool(status["backend"].get("failing_since")),
    )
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
