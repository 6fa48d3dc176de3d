"""The test cluster's MinIO, read without any of Embank's code."""

import json
import os
from pathlib import Path
from xml.etree import ElementTree

from cluster import NAMESPACE, kubectl, run

NAME = "models"
KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")


def request(method, path=""):
    return run(
        *("curl", "--silent", "--show-error", "--fail", "--request", method),
        *("--aws-sigv4", "aws:amz:us-east-1:s3", "--user", ":".join(os.environ[key] for key in KEYS)),
        *("--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD"),
        f"{os.environ['AWS_ENDPOINT_URL']}/{NAME}{path}",
    )


def objects():
    return {key.text for key in ElementTree.fromstring(request("GET")).iterfind(".//{*}Key")}


def create_secret(name):
    kubectl("create", "secret", "generic", name, *(f"--from-literal={key}={os.environ[key]}" for key in KEYS))


def object_store(secret="s3-keys"):
    return {
        "url": f"s3://{NAME}/embank",
        "endpoint": os.environ["AWS_ENDPOINT_URL"],
        "allowHttp": True,
        "credentialsSecret": secret,
    }


def prefix(table):
    return f"embank/{NAMESPACE}/{table.name}/{table.resource()['metadata']['uid']}/"


def manifests(prefix):
    """The checkpoints of one table, by id."""
    keys = [key for key in objects() if key.startswith(f"{prefix}checkpoints/")]
    return {Path(key).stem: json.loads(request("GET", f"/{key}")) for key in keys}
