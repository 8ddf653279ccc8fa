"""The files agree with each other, and keep the defaults that make a cluster safe."""

import re
import shlex

import pytest

from raycap.runtime.internals import daemon_environment
from tests.deploy import files
from tests.deploy.files import DOCKERFILE, ROOT


def copied_into_image():
    lines = re.findall(r"^COPY (.+)$", DOCKERFILE.read_text(), re.MULTILINE)
    return {source for line in lines for source in line.split()[:-1]}


@pytest.mark.parametrize(
    "name",
    [
        "cluster/aws.yaml",
        "cluster/local.yaml",
        "cluster/rayjob.yaml",
        "infra/Dockerfile",
        "docs/scaling.md",
    ],
)
def test_ray_is_the_version_of_the_constraints(name):
    pinned = re.findall(r"^ray==(.+)$", (ROOT / "constraints.txt").read_text(), re.MULTILINE)
    named = re.findall(r'(?:ray-|rayVersion: ")(\d+\.\d+\.\d+)', (ROOT / name).read_text())
    assert set(named) == set(pinned)


def test_the_image_installs_only_what_the_constraints_pin():
    installs = re.findall(r"pip install .*", DOCKERFILE.read_text())
    assert installs
    assert all("--constraint constraints.txt" in line or "--no-deps" in line for line in installs)


def test_the_image_keeps_idle_workers_as_long_as_the_embedded_ray():
    [(name, value)] = daemon_environment().items()
    assert f"ENV {name}={value}\n" in DOCKERFILE.read_text()


def test_the_builder_gets_only_what_the_image_copies():
    rules = [line for line in (ROOT / ".dockerignore").read_text().splitlines() if line[0] != "#"]
    assert rules[0] == "*"
    assert {rule[1:] for rule in rules if rule.startswith("!")} == copied_into_image()


@pytest.mark.parametrize("name", ["aws.yaml", "local.yaml"])
def test_launcher_files_override_rays_unsafe_defaults(name):
    from ray.autoscaler._private.util import prepare_config

    config = prepare_config(files.cluster_config(name))
    assert config["auth_mode"] == "token"
    assert config["head_setup_commands"] == config["worker_setup_commands"] == []
    assert "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1].split()
    assert f"--tag {config['docker']['image']} " in DOCKERFILE.read_text()


def test_the_rayjob_is_private_and_ends_its_cluster():
    *accounts, job = files.kubernetes_objects()
    cluster = job["spec"]["rayClusterSpec"]
    assert job["spec"]["shutdownAfterJobFinishes"]
    assert cluster["authOptions"] == {"mode": "token"}
    assert cluster["headGroupSpec"]["serviceType"] == "ClusterIP"
    assert cluster["enableInTreeAutoscaling"]
    assert cluster["autoscalerOptions"]["version"] == "v2"

    head, *workers = [pod["spec"]["serviceAccountName"] for pod in files.pod_templates(job)]
    assert head not in workers
    assert {head, *workers} == {account["metadata"]["name"] for account in accounts}


def test_the_rayjobs_script_is_in_the_image_and_its_flags_are_those_of_run():
    import typer.main

    from raycap.cli import app

    _, script, *arguments = shlex.split(files.kubernetes_objects()[-1]["spec"]["entrypoint"])
    folder = re.findall(r"^WORKDIR (.+)$", DOCKERFILE.read_text(), re.MULTILINE)[0]
    assert script == f"{folder}/jobs/run.py"
    assert "jobs" in copied_into_image()
    given = typer.main.get_command(app).commands["run"].make_context("run", arguments).params
    [fetched] = re.findall(r'ARG FETCH="(.+)"', DOCKERFILE.read_text())
    assert given["recipe"] in fetched.split()


def test_the_rayjobs_workers_keep_to_the_zone_of_its_head():
    head, *workers = files.pod_templates(files.kubernetes_objects()[-1])
    beside_head = {
        "labelSelector": {"matchLabels": head["metadata"]["labels"]},
        "topologyKey": "topology.kubernetes.io/zone",
    }
    for pod in workers:
        assert list(pod["spec"]["affinity"]["podAffinity"].values()) == [[beside_head]]


def test_the_image_finds_the_driver_that_gke_mounts():
    assert "ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64\n" in DOCKERFILE.read_text()


@pytest.mark.parametrize(
    ("parameter", "value", "allowed"),
    [
        ("SshCidr", "203.0.113.7/32", True),
        ("SshCidr", "198.18.0.0/16", True),
        ("SshCidr", "0.0.0.0/0", False),
        ("SshCidr", "128.0.0.0/1", False),
        ("SshCidr", "203.0.113.7", False),
        ("SshCidr", "", False),
        ("DataBucket", "", True),
        ("DataBucket", "my.photos-2", True),
        ("DataBucket", "*", False),
        ("DataBucket", "s3://photos", False),
    ],
)
def test_the_stack_refuses_parameters_that_open_too_much(parameter, value, allowed):
    pattern = files.template()["Parameters"][parameter]["AllowedPattern"]
    assert bool(re.fullmatch(pattern, value)) == allowed


def test_the_bucket_is_private_and_keeps_no_stray_parts():
    """Read from the template, since moto applies only a bucket's encryption."""
    resources = files.template()["Resources"]
    bucket = resources["Bucket"]["Properties"]
    assert list(bucket["PublicAccessBlockConfiguration"].values()) == [True] * 4
    [rule] = bucket["LifecycleConfiguration"]["Rules"]
    assert rule.keys() == {"Status", "AbortIncompleteMultipartUpload"}
    assert rule["Status"] == "Enabled"
    [denial] = resources["OnlyTls"]["Properties"]["PolicyDocument"]["Statement"]
    assert (denial["Effect"], denial["Action"], denial["Principal"]) == ("Deny", "s3:*", "*")
    assert denial["Condition"] == {"Bool": {"aws:SecureTransport": "false"}}
