import os

import bucket
import pytest
from cluster import NAMESPACE, OPERATOR_NAMESPACE, CommandFailed, apply, eventually, exists, install, kubectl


@pytest.fixture(scope="session", autouse=True)
def installation():
    if "EMBANK_E2E_IMAGE" not in os.environ:
        pytest.exit("run these tests with `make e2e`, which gives them a cluster of their own", returncode=1)
    for namespace in (OPERATOR_NAMESPACE, NAMESPACE):
        kubectl("create", "namespace", namespace)
        kubectl("label", "namespace", namespace, "pod-security.kubernetes.io/enforce=restricted")
    for kind in ("PodMonitor", "PrometheusRule"):
        define_monitoring_kind(kind)
    install()
    bucket.request("PUT")
    bucket.create_secret("s3-keys")


def define_monitoring_kind(kind):
    """Stands in for a CRD of the Prometheus operator, and takes any fields."""
    group, plural = "monitoring.coreos.com", f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    version = {"name": "v1", "served": True, "storage": True, "schema": schema}
    spec = {
        "group": group,
        "scope": "Namespaced",
        "names": {"kind": kind, "plural": plural},
        "versions": [version],
    }
    apply("CustomResourceDefinition", f"{plural}.{group}", version="apiextensions.k8s.io/v1", spec=spec)
    established = '--output=jsonpath={.status.conditions[?(@.type=="Established")].status}'
    eventually(
        f"{plural} to be served", lambda: kubectl("get", f"crd/{plural}.{group}", established) == "True"
    )


@pytest.fixture(scope="module", autouse=True)
def no_leftovers(installation):
    kubectl("annotate", "embeddingtables", "--all", "--overwrite", "embank.dev/skip-final-checkpoint=true")
    kubectl("delete", "embank,statefulsets", "--all", "--wait=false")
    # Their pods would take room on the machine, and their conditions would show in the metrics.
    eventually("earlier tables to go", lambda: not exists("embank,pods"))


def pytest_collection_modifyitems(items):
    """Clearing away hundreds of tables would slow whatever came next."""
    items.sort(key=lambda item: item.path.name == "test_scale.py")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """The cluster is gone by the time that anyone reads a failure, so attach its state."""
    report = yield
    if report.failed and "EMBANK_E2E_IMAGE" in os.environ:
        for command in (
            ("get", "embeddingtables,embeddingcheckpoints,pods,pvc", "--output=wide"),
            ("events", "--types=Warning", "--all-namespaces"),
            ("logs", "--selector=embank.dev/table", "--prefix", "--tail=20", "--ignore-errors"),
            ("logs", "deployment/embank-operator", "--namespace", OPERATOR_NAMESPACE, "--tail=30"),
        ):
            try:
                output = kubectl(*command)
            except CommandFailed as failure:
                output = str(failure)
            report.sections.append((" ".join(("kubectl", *command)), output))
    return report
