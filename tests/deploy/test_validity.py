"""Every file of cluster/ and infra/ passes its own tool's schema or linter."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.deploy import files
from tests.deploy.files import ROOT


def check_launcher_file(path):
    from ray.autoscaler._private.util import prepare_config, validate_config
    from ray.scripts.scripts import cli

    config = prepare_config(files.cluster_config(path.name))
    validate_config(config)
    for command in config["head_start_ray_commands"] + config["worker_start_ray_commands"]:
        words = shlex.split(command)
        name, *arguments = words[words.index("ray") + 1 :]
        cli.commands[name].make_context(name, arguments)  # Parses the flags, and runs nothing.
    for command in config["initialization_commands"]:
        subprocess.run(["bash", "-n", "-c", command], check=True)
    return config


def check_aws(path):
    """Ray's schema accepts anything under `provider` and `node_config`, so ask EC2's."""
    import botocore.session
    from botocore.validate import validate_parameters

    config = check_launcher_file(path)
    assert set(config["provider"]) == {"type", "region", "cache_stopped_nodes", "key_pair"}
    ec2 = botocore.session.get_session().get_service_model("ec2")
    request = ec2.operation_model("RunInstances").input_shape
    for node_type in config["available_node_types"].values():
        machine = node_type["node_config"]
        validate_parameters({**machine, "MinCount": 1, "MaxCount": 1}, request)
        assert machine["InstanceType"] in request.members["InstanceType"].enum


def check_rayjob(path):
    """No Python package carries KubeRay's CRD. This checks all that Kubernetes and Ray read."""
    from kubernetes_validate import validate
    from ray.autoscaler._private.kuberay.autoscaling_config import (
        _derive_autoscaling_config_from_ray_cr,
    )

    *accounts, job = files.kubernetes_objects()
    pods = [{"apiVersion": "v1", "kind": "Pod", **pod} for pod in files.pod_templates(job)]
    for described in accounts + pods:
        validate(described, "1.34", strict=True)

    metadata = {**job["metadata"], "namespace": "default"}
    config = _derive_autoscaling_config_from_ray_cr(
        {"metadata": metadata, "spec": job["spec"]["rayClusterSpec"]}
    )
    seen = {
        name: (kind["min_workers"], kind["resources"]["CPU"] > 0, "GPU" in kind["resources"])
        for name, kind in config["available_node_types"].items()
    }
    assert seen == {"headgroup": (0, False, False), "cpu": (0, True, False), "gpu": (0, True, True)}


def check_template(path):
    from cfnlint.api import ManualArgs, lint

    region = files.cluster_config("aws.yaml")["provider"]["region"]
    # I3510 checks that each IAM action fits the kind of resource that it is granted on.
    settings = ManualArgs(regions=[region], include_checks=["I3510"], include_experimental=True)
    assert lint(path.read_text(), config=settings) == []


def check_dockerfile(path):
    folders = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    hadolint = shutil.which("hadolint", path=folders)
    assert hadolint, "hadolint is missing; `make test-all` installs it."
    done = subprocess.run([hadolint, path], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


CHECKS = [
    pytest.param("cluster/aws.yaml", check_aws),
    pytest.param("cluster/local.yaml", check_launcher_file),
    pytest.param("cluster/rayjob.yaml", check_rayjob),
    pytest.param("infra/stack.yaml", check_template),
    pytest.param("infra/Dockerfile", check_dockerfile, marks=pytest.mark.s3server),
]
CHECKED_WITH_THE_SERVER = {"cluster/serve.yaml"}


@pytest.mark.parametrize(("name", "check"), CHECKS)
def test_file_is_valid(name, check):
    check(ROOT / name)


def test_every_file_has_a_check():
    present = {
        path.relative_to(ROOT).as_posix()
        for folder in ("cluster", "infra")
        for path in (ROOT / folder).rglob("*")
        if path.is_file()
    }
    assert present - CHECKED_WITH_THE_SERVER == {case.values[0] for case in CHECKS}
