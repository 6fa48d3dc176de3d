import json
from contextlib import ExitStack

import pytest

import embank


@pytest.fixture
def manifest(tmp_path):
    def write(name="t", **spec):
        head = {"apiVersion": "embank.dev/v1alpha1", "kind": "EmbeddingTable", "metadata": {"name": name}}
        path = tmp_path / f"{name}.yaml"
        path.write_text(json.dumps({**head, "spec": {"dimension": 2, **spec}}))
        return path

    return write


@pytest.fixture
def open_table(manifest, tmp_path):
    """Runs a table in this process until the test ends."""
    with ExitStack() as stack:
        yield lambda name="t", **spec: stack.enter_context(
            embank.open(manifest(name, **spec), tmp_path / "here")
        )
