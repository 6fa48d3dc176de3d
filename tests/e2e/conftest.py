import os

import bucket
import pytest
from cluster import NAMESPACE, ROOT, CommandFailed, kubectl, run

OPERATOR_NAMESPACE = "embank-system"


@pytest.fixture(scope="session", autouse=True)
def installation():
    image = os.environ.get("EMBANK_E2E_IMAGE")
    if not image:
        pytest.exit("run these tests with `make e2e`, which gives them a cluster of their own", returncode=1)
    for namespace in (OPERATOR_NAMESPACE, NAMESPACE):
        kubectl("create", "namespace", namespace)
        kubectl("label", "namespace", namespace, "pod-security.kubernetes.io/enforce=restricted")
    repository, tag = image.split(":")
    run(
        *("helm", "install", "embank", ROOT / "charts/embank", "--namespace", OPERATOR_NAMESPACE),
        *("--set", f"image.repository={repository},image.tag={tag}", "--wait", "--timeout=2m"),
    )
    bucket.request("PUT")
    bucket.create_secret("s3-keys")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """The cluster is gone by the time that anyone reads a failure, so attach its state."""
    report = yield
    if report.failed and "EMBANK_E2E_IMAGE" in os.environ:
        for command in (
            ("get", "embeddingtables,pods,pvc", "--output=wide"),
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
