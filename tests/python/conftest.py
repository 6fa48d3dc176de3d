import pytest
from servers import Server, free_ports
from training import FailPoint


@pytest.fixture
def start(tmp_path):
    """Starts a server without waiting for it, and kills it after the test."""
    servers = []

    def start(*arguments, port=None, **variables):
        (port,) = [port] if port else free_ports(1)
        arguments = ("--data-dir", tmp_path / f"data-{len(servers)}", *arguments)
        servers.append(Server(port, arguments, variables, tmp_path / f"log-{len(servers)}"))
        return servers[-1]

    yield start
    for server in servers:
        server.kill()


@pytest.fixture
def serve(start, manifest):
    """One process with every shard."""
    return lambda variables=None, **spec: start("-f", manifest(**spec), **variables or {}).wait_until_ready()


@pytest.fixture
def cluster(start, manifest):
    """A process for each shard. `detour` maps the shards' ports to those that others are told."""

    def cluster(shards, detour=list, variables=None, **spec):
        path, ports = manifest(shards=shards, **spec), free_ports(shards)
        peers = ",".join(f"http://127.0.0.1:{port}" for port in detour(ports))
        arguments = ("-f", path, "--peers", peers, "--shard")
        nodes = [start(*arguments, shard, port=port, **variables or {}) for shard, port in enumerate(ports)]
        return [node.wait_until_ready() for node in nodes]

    return cluster


@pytest.fixture
def bucket(tmp_path):
    return tmp_path / "a bucket"


@pytest.fixture
def store(bucket):
    return {"url": bucket.as_uri()}


@pytest.fixture
def fail_point(tmp_path):
    return FailPoint(tmp_path / "fail-point")
