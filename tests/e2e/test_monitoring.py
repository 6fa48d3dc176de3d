"""The chart's PodMonitors, alerts and dashboard, with a real Prometheus."""

import json
import re
import shutil
import subprocess
import urllib.parse
import urllib.request
from contextlib import suppress
from functools import partial

import bucket
import pytest
from cluster import NAMESPACE, OPERATOR_NAMESPACE, ROOT, Table, eventually, get, run, secret

# On the cluster's own loopback.
ADDRESS = "127.0.0.1:9090"


def rule_file():
    return get("prometheusrule", "embank-alerts", "--namespace", OPERATOR_NAMESPACE)["spec"]


def scrape_config(monitor, folder):
    """What the Prometheus operator makes of a PodMonitor, for the fields that ours use."""
    (endpoint,) = monitor["spec"]["podMetricsEndpoints"]
    name, namespace = monitor["metadata"]["name"], monitor["metadata"]["namespace"]
    selector = ",".join(map("=".join, monitor["spec"]["selector"]["matchLabels"].items()))
    targets = [
        {
            "targets": [f"{pod['status']['podIP']}:{port['containerPort']}"],
            "labels": {"namespace": namespace, "pod": pod["metadata"]["name"]},
        }
        for pod in get("pods", "--namespace", namespace, "--selector", selector)["items"]
        for port in pod["spec"]["containers"][0]["ports"]
        if port["name"] == endpoint["port"]
    ]
    config = {
        "job_name": f"{namespace}/{name}",
        "static_configs": targets,
        "scheme": endpoint.get("scheme", "http"),
        "honor_labels": endpoint.get("honorLabels", False),
        "relabel_configs": [
            {"target_label": rule["targetLabel"], "replacement": rule["replacement"]}
            for rule in endpoint.get("relabelings", [])
        ],
    }
    if tls := endpoint.get("tlsConfig"):
        ca, token = (
            secret(ref["name"])[ref["key"]]
            for ref in (tls["ca"]["secret"], endpoint["authorization"]["credentials"])
        )
        (folder / f"{name}.crt").write_text(ca)
        config["tls_config"] = {"ca_file": f"{name}.crt", "server_name": tls["serverName"]}
        config["authorization"] = {"credentials": token}
    return config


def query(expression):
    url = f"http://{ADDRESS}/api/v1/query?" + urllib.parse.urlencode({"query": expression})
    with urllib.request.urlopen(url) as reply:
        return json.load(reply)["data"]["result"]


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prometheus")
    checkpoints = {"schedule": "0 3 * * *", "objectStore": bucket.object_store()}
    table = Table("watched").apply(shards=2, checkpoints=checkpoints).wait_until_ready()
    table.request("/put", {"ids": [1, 2], "values": [[1, 2, 3, 4]] * 2})
    table.request("/checkpoints?wait=true", {})
    table.request("/lookup", {"ids": list(range(20))})
    monitors = [
        get("podmonitor", "watched"),
        get("podmonitor", "embank-operator", "--namespace", OPERATOR_NAMESPACE),
    ]
    config = {
        "global": {"scrape_interval": "1s"},
        "scrape_configs": [scrape_config(m, folder) for m in monitors],
    }
    (folder / "prometheus.yml").write_text(json.dumps(config))
    command = [
        "prometheus",
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        f"--web.listen-address={ADDRESS}",
    ]

    def has_scraped():
        with suppress(OSError):
            return len(query("sum_over_time(up[1m]) > 2")) == 3

    with subprocess.Popen([*command, "--log.level=error"], cwd=folder) as server:
        try:
            eventually("both shards and the operator to be scraped", has_scraped)
            yield
        finally:
            server.terminate()


def test_every_dashboard_query_gives_a_result(prometheus):
    dashboard = get("configmap", "embank-dashboard", "--namespace", OPERATOR_NAMESPACE)["data"]["embank.json"]
    for variable, value in {"$namespace": NAMESPACE, "$table": "watched", "$__rate_interval": "1m"}.items():
        dashboard = dashboard.replace(variable, value)
    queries = [target["expr"] for panel in json.loads(dashboard)["panels"] for target in panel["targets"]]
    assert len(queries) > 10
    for expression in queries:
        eventually(f"a result of {expression}", partial(query, expression))


def test_the_alerts_name_real_metrics_and_spare_a_healthy_table(prometheus):
    for rule in rule_file()["groups"][0]["rules"]:
        metrics = set(re.findall(r"embank_\w+", rule["expr"])) - {"embank_table"}
        for metric in metrics:
            eventually(f"the metric {metric}", partial(query, metric))
        eventually(f"{rule['alert']} to be silent", lambda rule=rule: not query(rule["expr"]))


def test_each_alert_fires_in_promtool_and_has_a_runbook(tmp_path):
    (tmp_path / "rules.json").write_text(json.dumps(rule_file()))
    cases = shutil.copy(ROOT / "tests/e2e/alerts.yaml", tmp_path)
    run("promtool", "check", "rules", "--lint=all", tmp_path / "rules.json")
    run("promtool", "test", "rules", cases)
    for rule in rule_file()["groups"][0]["rules"]:
        assert f'alertname="{rule["alert"]}"' in (tmp_path / "alerts.yaml").read_text()
        assert f"\n## {rule['alert']}\n" in (ROOT / "docs/runbooks.md").read_text()
