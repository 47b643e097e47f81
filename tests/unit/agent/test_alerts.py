"""The alert rules, as promtool evaluates them."""

import json
import subprocess
from pathlib import Path

import pytest

ALERTS = Path(__file__).parents[3] / "etc/ovn-metadata-alerts.yaml"
EXPIRY = "certificate_expiry_timestamp_seconds"
DAY_S = 86400


def promtool(*arguments):
    done = subprocess.run(["promtool", *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_rules_are_valid(need):
    need("promtool")
    promtool("check", "rules", ALERTS)


@pytest.mark.parametrize(
    ("alert", "series", "fires"),
    [
        ("SignatureRefused", {"signature_accepted": 0}, True),
        ("SignatureRefused", {"signature_accepted": 1}, False),
        ("CertificateExpires", {EXPIRY: 14 * DAY_S}, True),
        ("CertificateExpires", {EXPIRY: 16 * DAY_S}, False),
        ("VersionsDiffer", {f'build_info{{version="{n}"}}': 1 for n in "12"}, True),
        ("VersionsDiffer", {f'build_info{{version="1",instance="{n}"}}': 1 for n in "ab"}, False),
        ("SouthboundUnstable", {f'southbound_server_info{{server="{n}"}}': 1 for n in "abc"}, True),
        ("SouthboundUnstable", {f'southbound_server_info{{server="{n}"}}': 1 for n in "ab"}, False),
    ],
)
def test_an_alert_fires_for_its_cause_alone(need, tmp_path, alert, series, fires):
    need("promtool")
    case = {
        "interval": "4m",
        "input_series": [
            {"series": f"ovn_metadata_{name}", "values": f"{value}+0x400"}
            for name, value in series.items()
        ],
        "promql_expr_test": [
            {
                "expr": f'count(ALERTS{{alertname="Metadata{alert}",alertstate="firing"}})',
                "eval_time": "25h",
                "exp_samples": [{"labels": "{}", "value": 1}] * fires,
            }
        ],
    }
    test = {"rule_files": [str(ALERTS)], "evaluation_interval": "4m", "tests": [case]}
    (path := tmp_path / "test.json").write_text(json.dumps(test))
    promtool("test", "rules", path)
