"""Installing, upgrading and removing the chart."""

import shutil

import pytest
from cluster import (
    NAMESPACE,
    OPERATOR_NAMESPACE,
    ROOT,
    CommandFailed,
    Table,
    eventually,
    get,
    install,
    kubectl,
    leader,
    operators,
    run,
    wait_for_operators,
)

ACCOUNT = f"--as=system:serviceaccount:{OPERATOR_NAMESPACE}:embank-operator"


@pytest.mark.parametrize("value", ["replica=2", "image.pullPolicy=Often", "monitoring.alert.enabled=true"])
def test_a_wrong_value_is_refused(value):
    with pytest.raises(CommandFailed, match="schema"):
        install(value)


def test_no_permission_has_a_wildcard():
    roles = get("roles,clusterroles", "--all-namespaces", "--selector=app.kubernetes.io/name=embank-operator")
    words = [
        word for role in roles["items"] for rule in role["rules"] for part in rule.values() for word in part
    ]
    assert "secrets" in words
    assert not any("*" in word for word in words)


def test_an_upgrade_changes_the_crd_and_a_standby_takes_over(tmp_path):
    chart = shutil.copytree(ROOT / "charts/embank", tmp_path / "chart")
    crds = chart / "files/crds.yaml"
    crds.write_text(crds.read_text().replace("- etable\n", "- etable\n    - newer\n"))
    install("replicas=2", chart=chart)
    assert "newer" in get("crd", "embeddingtables.embank.dev")["spec"]["names"]["shortNames"]

    def logs():
        names = [pod["metadata"]["name"] for pod in operators()]
        return {name: kubectl("logs", name, "--namespace", OPERATOR_NAMESPACE) for name in names}

    def leaders():
        return [name for name, log in logs().items() if '"leading"' in log]

    (first,) = eventually("a leader", leaders)
    assert leader()["metadata"]["name"] == first
    kubectl("delete", "pod", first, "--namespace", OPERATOR_NAMESPACE)
    Table("led").apply().wait_until_ready()
    wait_for_operators()
    assert len(leaders()) == 1


def test_tables_outlive_an_uninstall_and_one_namespace_is_enough():
    table = Table("survivor").apply().wait_until_ready()
    runs = table.runs()
    run("helm", "uninstall", "embank", "--namespace", OPERATOR_NAMESPACE, "--wait")
    try:
        eventually("the operator to stop", lambda: not operators())
        assert table.request("/put", {"ids": [1], "values": [[1, 2, 3, 4]]})[0] == 200
        Table("elsewhere").apply("--namespace=default")
        assert f"namespace {NAMESPACE}" in install(f"watchNamespace={NAMESPACE}")
        with pytest.raises(CommandFailed, match="no"):
            kubectl("auth", "can-i", "get", "secrets", ACCOUNT, "--namespace=default")
        Table("inside").apply().wait_until_ready()
        assert "status" not in get("etable", "elsewhere", "--namespace=default")
        assert table.runs() == runs
    finally:
        kubectl("delete", "etable", "elsewhere", "--namespace=default", "--ignore-not-found")
        install()
