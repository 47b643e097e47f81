"""The alert rules and the dashboard, on real Prometheus that scrapes a real agent."""

import contextlib
import json
import re
import time
import urllib.parse
import urllib.request
from pathlib import Path

import yaml

import ovn_metadata
from ovn_metadata.sandbox.machine import wait
from ovn_metadata.sandbox.tls import Authority

ETC = Path(__file__).parents[3] / "etc"
ALERTS = ETC / "ovn-metadata-alerts.yaml"
PANELS = json.loads((ETC / "ovn-metadata-dashboard.json").read_text())["panels"]
VARIABLES = {"$instance": ".*", "$__rate_interval": "1m"}


def ask(route, **parameters):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    url = f"http://127.0.0.1:9090/api/v1/{route}?{urllib.parse.urlencode(parameters)}"
    with opener.open(url) as reply:
        return json.load(reply)["data"]


def query(expression):
    for variable, value in VARIABLES.items():
        expression = expression.replace(variable, value)
    return ask("query", query=expression)["result"]


def is_up():
    with contextlib.suppress(OSError):
        return query('ovn_metadata_guests{state="served"} == 1')


def start_prometheus(host):
    job = {"job_name": "ovn-metadata", "static_configs": [{"targets": ["127.0.0.1:9469"]}]}
    intervals = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config = {"global": intervals, "rule_files": [str(ALERTS)], "scrape_configs": [job]}
    (path := host.directory / "prometheus.yml").write_text(json.dumps(config))
    storage = f"--storage.tsdb.path={host.directory}/tsdb"
    host.spawn("prometheus", ["prometheus", f"--config.file={path}", storage])
    wait(is_up, "a scrape that shows the guest", 60)


def test_every_query_finds_its_series_and_a_wrong_secret_raises_its_alert(
    need, cloud, host, agent, nova
):
    need("prometheus")
    authority = Authority(host)  # for two days
    nova.start(authority.issue("127.0.0.1"))
    tls = {"nova_metadata_protocol": "https", "auth_ca_cert": authority.certificate}
    agent.start({"metadata.metrics_listen": "127.0.0.1:9469", **tls})
    (guest := cloud.add_guest(cloud.add_network())).wait_served()
    start_prometheus(host)
    assert query(f'ovn_metadata_build_info{{version="{ovn_metadata.__version__}"}} == 1')
    assert query('ovn_metadata_southbound_server_info{server=~".+ovnsb_db.sock"} == 1')
    assert query("ovn_metadata_signature_accepted == 1")
    [expiry] = query('ovn_metadata_certificate_expiry_timestamp_seconds{option="auth_ca_cert"}')
    assert 1.9 < (float(expiry["value"][1]) - time.time()) / 86400 <= 2

    nova.secret = "another"
    guest.probe(method="POST", body=b"x")
    raised = {"MetadataCertificateExpires", "MetadataSignatureRefused", "MetadataAgentInTrouble"}
    wait(
        lambda: raised <= {each["labels"]["alertname"] for each in ask("alerts")["alerts"]},
        "the alerts",
        60,
    )
    for panel in PANELS:
        for target in panel["targets"]:
            expression = target["expr"].removesuffix(" or vector(0)")
            if panel["title"] != "Hosts that are down":
                wait(lambda each=expression: query(each), f"series for {panel['title']!r}")
    for group in yaml.safe_load(ALERTS.read_text())["groups"]:
        for name in re.findall(r"\b(?:ovn_metadata|process)_\w+", str(group["rules"])):
            assert query(name), name

    agent.stop()
    [down] = [each for each in PANELS if each["title"] == "Hosts that are down"]
    wait(lambda: query(down["targets"][0]["expr"])[0]["value"][1] == "1", "the host to be down")
