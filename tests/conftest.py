import json

import pytest


@pytest.fixture
def manifest(tmp_path):
    def write(name="t", **spec):
        head = {"apiVersion": "embank.dev/v1alpha1", "kind": "EmbeddingTable", "metadata": {"name": name}}
        path = tmp_path / f"{name}.yaml"
        path.write_text(json.dumps({**head, "spec": {"dimension": 2, **spec}}))
        return path

    return write
