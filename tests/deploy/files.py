"""The files of cluster/ and infra/, read as their tools read them."""

import string
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
STACK = ROOT / "infra/stack.yaml"
DOCKERFILE = ROOT / "infra/Dockerfile"


def cluster_config(name):
    pytest.importorskip("ray", minversion="2.61")  # An older `ray up` refuses `auth_mode`.
    return yaml.safe_load((ROOT / "cluster" / name).read_text())


def template():
    from cfnlint.decode import cfn_yaml

    return cfn_yaml.load(STACK)


def kubernetes_objects():
    """cluster/rayjob.yaml after envsubst: the service accounts, then the RayJob."""
    text = string.Template((ROOT / "cluster/rayjob.yaml").read_text()).substitute(
        IMAGE="registry.example/raycap:tag",
        BUCKET="bucket",
        ROLE_ARN="arn:aws:iam::123456789012:role/pods",
    )
    return list(yaml.safe_load_all(text))


def pod_templates(job):
    cluster = job["spec"]["rayClusterSpec"]
    return [group["template"] for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"])]
