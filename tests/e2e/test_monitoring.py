"""The files in monitoring/, against real Prometheus and the demo's simulated fleet."""

import json
import math
import re
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest
import yaml

from testbed import servers

MONITORING = Path(__file__).parents[2] / "monitoring"
ALERTS = MONITORING / "alerts.yaml"
RULES = yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]

pytestmark = pytest.mark.usefixtures("real_servers")


class FleetDemo(servers.Server):
    def _command(self):
        addresses = "--listen", "127.0.0.1:0", "--admin-listen", f"127.0.0.1:{self.port}"
        return [sys.executable, "-m", "sidecar", "demo", "--fleet", *addresses]

    def _ready_url(self):
        return f"{self.url}/readyz"


@pytest.fixture(scope="module")
def scraped(real_servers):
    demo = FleetDemo()
    with servers.Prometheus(demo.url, [ALERTS]) as prometheus, demo:
        yield demo, prometheus


def promtool(*arguments, text=None):
    done = subprocess.run([servers.PROMTOOL, *arguments], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def has_data(prometheus, query):
    query = query.replace("$instance", ".*").replace("$__rate_interval", "1m")
    return any(
        math.isfinite(float(each["value"][1])) for each in prometheus.api("query", query=query)["result"]
    )


def without_data(prometheus, queries, timeout_s=60):
    deadline_s = time.monotonic() + timeout_s
    while (
        queries := [each for each in queries if not has_data(prometheus, each)]
    ) and time.monotonic() < deadline_s:
        time.sleep(0.5)
    return queries


def test_promtool_passes_the_rules_and_every_alert_has_a_test():
    cases = MONITORING / "alerts.test.yaml"
    promtool("check", "rules", ALERTS)
    promtool("test", "rules", cases)
    checks = [
        check for case in yaml.safe_load(cases.read_text())["tests"] for check in case["alert_rule_test"]
    ]
    assert {check["alertname"] for check in checks if check["exp_alerts"]} == {
        rule["alert"] for rule in RULES
    }


def test_every_dashboard_query_returns_data_from_the_demo(scraped):
    panels = json.loads((MONITORING / "grafana.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels if panel["type"] != "row" for target in panel["targets"]]
    assert queries
    assert without_data(scraped[1], queries) == []


def test_every_alert_reads_metrics_that_exist_and_none_fires_on_the_demo(scraped):
    demo, prometheus = scraped
    names = {name for rule in RULES for name in re.findall(r"headway_\w+", rule["expr"])}
    assert names <= set(re.findall(r"# TYPE (\w+)", httpx.get(f"{demo.url}/metrics", trust_env=False).text))
    assert without_data(prometheus, ["headway_requests_total"]) == []
    rules = prometheus.api("rules")["groups"][0]["rules"]
    assert [(each["health"], each["state"] == "firing") for each in rules] == [("ok", False)] * len(RULES)


class ExamplePrometheus(servers.Prometheus):
    """Runs monitoring/prometheus.yaml, aimed at the test's own port."""

    def __init__(self, admin_url, token):
        super().__init__(admin_url)
        self.target, self.token = admin_url.removeprefix("http://"), token

    def _prepare_folder(self):
        text = (MONITORING / "prometheus.yaml").read_text()
        config = yaml.safe_load(text) | {"global": {"scrape_interval": "500ms"}}
        (job,) = config["scrape_configs"]
        job["static_configs"] = [{"targets": [self.target]}]
        (self.folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        (self.folder / "alerts.yaml").write_text(ALERTS.read_text())
        (self.folder / "admin-token").write_text(f"{self.token}\n")


def test_the_example_scrape_sees_tenants_with_the_token_and_totals_without():
    demo = FleetDemo({"HEADWAY_ADMIN_TOKEN": "right"})
    with ExamplePrometheus(demo.url, "right") as trusted, ExamplePrometheus(demo.url, "wrong") as other, demo:
        assert without_data(trusted, ['headway_requests_total{tenant!=""}']) == []
        assert without_data(other, ["headway_requests_total"]) == []
        assert not has_data(other, '{tenant!=""}')
        promtool("check", "metrics", text=httpx.get(f"{demo.url}/metrics", trust_env=False).text)


def test_promtool_passes_the_metrics(scraped):
    demo, prometheus = scraped
    assert without_data(prometheus, ["headway_requests_total"]) == []
    promtool("check", "metrics", text=httpx.get(f"{demo.url}/metrics", trust_env=False).text)
