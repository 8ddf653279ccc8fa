"""Ray's launcher runs cluster/aws.yaml on the stack. Only AWS and SSH are stand-ins."""

import json
import subprocess
from fnmatch import fnmatchcase
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.deploy import files

S3_READ = {"s3:ListBucket", "s3:GetObject"}
S3_WRITE = {"s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload"}


class Ssh:
    """Takes the place of `subprocess`: records each command, and answers as a new machine would."""

    DEVNULL = subprocess.DEVNULL

    def __init__(self):
        self.commands, self.config_for_head = [], None

    def check_call(self, command, **_):
        self.commands.append(" ".join(command).replace("'\"'\"'", "'"))
        if command[0] == "rsync" and command[-1].endswith("ray_bootstrap_config.yaml"):
            self.config_for_head = json.loads(Path(command[-2]).read_text())

    def check_output(self, command):
        answers = {
            "command -v docker": b"/usr/bin/docker",
            ".Config.Env": b'["HOME=/home/ray"]',
            "printenv HOME": b"/home/ray",
            "/proc/meminfo": b"MemAvailable: 16000000 kB",
        }
        return next((said for asked, said in answers.items() if asked in " ".join(command)), b"")

    def only(self, words):
        [command] = [command for command in self.commands if words in command]
        return command


def add_worker(provider, config, kind):
    """What autoscaler v2 does on the head for one more machine."""
    from ray.autoscaler.v2.instance_manager.ray_installer import RayInstaller
    from ray.core.generated.instance_manager_pb2 import Instance

    tags = {"ray-node-type": "worker", "ray-user-node-type": kind}
    [machine] = provider.create_node(config.get_cloud_node_config(kind), tags, 1)
    provider.non_terminated_nodes({})
    ssh = Ssh()
    instance = Instance(cloud_instance_id=machine, instance_type=kind)
    RayInstaller(provider, config, ssh).install_ray(instance, "127.0.0.1")
    return ssh


@pytest.fixture(scope="module")
def cluster(account, stack):
    """`ray up`, then a worker of each kind comes and goes by the config that the head was given."""
    from ray._raylet import AuthenticationTokenLoader
    from ray.autoscaler._private import commands
    from ray.autoscaler._private.aws import node_provider, utils
    from ray.autoscaler.sdk import bootstrap_config
    from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig

    launches, head_calls, ssh = [], set(), {"head": Ssh()}
    config = bootstrap_config(files.cluster_config("aws.yaml"), no_config_cache=True)
    provider = node_provider.AWSNodeProvider(config["provider"], config["cluster_name"])
    clients = [provider.ec2.meta.client, provider.ec2_fail_fast.meta.client]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(node_provider, "TAG_BATCH_DELAY", 0)
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        clients[1].meta.events.register(
            "provide-client-params.ec2.RunInstances", lambda params, **_: launches.append(params)
        )
        commands.get_or_create_head_node(
            config, "aws.yaml", False, False, True, None, _provider=provider, _runner=ssh["head"]
        )

        for client in clients:
            client.meta.events.register(
                "before-call", lambda model, **_: head_calls.add(f"ec2:{model.name}")
            )
        on_head = AutoscalingConfig(ssh["head"].config_for_head)
        ssh |= {kind: add_worker(provider, on_head, kind) for kind in ("cpu", "gpu")}
        provider.terminate_nodes(provider.non_terminated_nodes({"ray-node-type": "worker"}))
        yield SimpleNamespace(
            config=ssh["head"].config_for_head,
            launches=dict(zip(ssh, launches, strict=True)),
            head_calls=head_calls,
            ssh=ssh,
        )
    utils.resource_cache.cache_clear()
    utils.client_cache.cache_clear()
    AuthenticationTokenLoader.instance().reset_cache()  # Or a later Ray would use this token.


def grants(account, profile):
    """Each (action, resource, condition) that a machine with this instance profile is allowed."""
    iam = account("iam")
    [role] = iam.get_instance_profile(InstanceProfileName=profile)["InstanceProfile"]["Roles"]
    assert iam.list_role_policies(RoleName=role["RoleName"])["PolicyNames"] == []
    found = []
    for policy in iam.list_attached_role_policies(RoleName=role["RoleName"])["AttachedPolicies"]:
        version = iam.get_policy_version(PolicyArn=policy["PolicyArn"], VersionId="v1")
        for one in version["PolicyVersion"]["Document"]["Statement"]:
            actions, resources = (
                [one[key]] if isinstance(one[key], str) else one[key]
                for key in ("Action", "Resource")
            )
            condition = one.get("Condition", {}).get("StringEquals", {})
            found += [(action, resource, condition) for action in actions for resource in resources]
    return found


def test_machines_start_in_the_stack_with_their_own_role(account, stack, cluster):
    for kind, launch in cluster.launches.items():
        subnets = cluster.config["available_node_types"][kind]["node_config"]["SubnetIds"]
        assert subnets == [stack["Subnet"]]
        assert launch["SecurityGroupIds"] == [stack["Firewall"]]
        assert launch["ImageId"] == account("ec2").describe_images()["Images"][0]["ImageId"]
        role = "head" if kind == "head" else "worker"
        assert launch["IamInstanceProfile"] == {"Name": f"raycap-{role}"}
        assert launch["MetadataOptions"]["HttpTokens"] == "required"
        [disk] = launch["BlockDeviceMappings"]
        assert disk["Ebs"]["Encrypted"] and disk["Ebs"]["DeleteOnTermination"]
        assert ("InstanceMarketOptions" in launch) == (kind == "cpu")


def test_the_head_offers_no_cpu_and_workers_start_from_zero(cluster):
    kinds = cluster.config["available_node_types"]
    assert kinds["head"]["resources"] == {"CPU": 0}
    assert kinds["cpu"]["resources"]["CPU"] > 0 and "GPU" not in kinds["cpu"]["resources"]
    assert kinds["gpu"]["resources"]["GPU"] > 0
    assert all(kind["min_workers"] == 0 for kind in kinds.values())
    assert cluster.config["max_workers"] == sum(kind["max_workers"] for kind in kinds.values())
    assert "export RAY_enable_autoscaler_v2=1" in cluster.ssh["head"].only("ray start")


def test_every_container_gets_the_stacks_image_and_the_token(stack, cluster):
    image = cluster.config["docker"]["image"]
    for kind, ssh in cluster.ssh.items():
        pull = ssh.only("docker login")
        assert f"--repository-names {stack['Repository'].split('/')[-1]} " in pull
        assert f'docker tag "$repository:{image.split(":")[1]}" {image}' in pull
        run = ssh.only("docker run")
        assert f"--net=host {image} " in run, "or IMDS needs a second hop"
        assert ":/home/ray/.ray/auth_token " in run
        assert ("--gpus=all" in run) == (kind == "gpu")
        assert "export RAY_AUTH_MODE=token" in ssh.only("ray start")


def test_ray_adds_no_role_and_only_ssh_comes_in(account, stack, cluster):
    roles = {role["RoleName"] for role in account("iam").list_roles()["Roles"]}
    assert roles == {"raycap-head", "raycap-worker"}
    groups = account("ec2").describe_security_groups()["SecurityGroups"]
    [group] = [group for group in groups if group["GroupName"] != "default"]
    sources = {
        (rule.get("FromPort"), rule.get("ToPort"), source.get("CidrIp") or source["GroupId"])
        for rule in group["IpPermissions"]
        for kind in ("IpRanges", "Ipv6Ranges", "PrefixListIds", "UserIdGroupPairs")
        for source in rule[kind]
    }
    assert sources == {(22, 22, stack["SshCidr"]), (None, None, group["GroupId"])}


def test_idle_workers_are_terminated_and_not_kept_stopped(account, cluster):
    reservations = account("ec2").describe_instances()["Reservations"]
    states = [machine["State"]["Name"] for one in reservations for machine in one["Instances"]]
    assert sorted(states) == ["running", "terminated", "terminated"]


def test_the_head_may_make_exactly_the_ec2_calls_that_ray_makes(account, cluster):
    allowed = {action for action, _, _ in grants(account, "raycap-head")}
    assert {action for action in allowed if action.startswith("ec2:")} == cluster.head_calls


def test_the_head_may_launch_with_what_the_cluster_file_names(account, stack, cluster):
    head = grants(account, "raycap-head")
    patterns = [resource.split(":")[-1] for action, resource, _ in head if "RunInstances" in action]
    for kind in ("cpu", "gpu"):
        machine = cluster.config["available_node_types"][kind]["node_config"]
        for used in (
            *(f"subnet/{subnet}" for subnet in machine["SubnetIds"]),
            *(f"security-group/{group}" for group in machine["SecurityGroupIds"]),
            f"launch-template/{stack['Machine']}",
            f"key-pair/{machine['KeyName']}",
            f"image/{machine['ImageId']}",
        ):
            assert any(fnmatchcase(used, pattern) for pattern in patterns), used


def test_the_head_touches_only_this_clusters_machines(account, stack, cluster):
    [tagged] = cluster.launches["cpu"]["TagSpecifications"]
    name = {tag["Key"]: tag["Value"] for tag in tagged["Tags"]}["ray-cluster-name"]
    head = grants(account, "raycap-head")
    assert [(action, when) for action, on, when in head if on.endswith(":instance/*")] == [
        ("ec2:RunInstances", {"aws:RequestTag/ray-cluster-name": name}),
        ("ec2:CreateTags", {"ec2:CreateAction": "RunInstances"}),
        ("ec2:CreateTags", {"aws:ResourceTag/ray-cluster-name": name}),
        ("ec2:TerminateInstances", {"aws:ResourceTag/ray-cluster-name": name}),
    ]
    assert [(action, on.split(":role/")[1]) for action, on, _ in head if "iam:" in action] == [
        ("iam:PassRole", "raycap-worker"),
        ("iam:CreateServiceLinkedRole", "aws-service-role/spot.amazonaws.com/*"),
    ]


@pytest.mark.parametrize(
    ("profile", "services"),
    [("raycap-head", {"s3", "ecr", "ec2", "iam"}), ("raycap-worker", {"s3", "ecr"})],
)
def test_roles_write_one_bucket_read_the_other_and_have_no_wildcards(
    account, stack, profile, services
):
    allowed, in_buckets = grants(account, profile), {}
    assert {action.split(":")[0] for action, _, _ in allowed} == services
    for action, resource, _ in allowed:
        assert "*" not in action
        assert resource != "*" or action in {"ec2:DescribeInstances", "ecr:GetAuthorizationToken"}
        if action.startswith("s3:"):
            bucket = resource.removeprefix("arn:aws:s3:::").removesuffix("/*")
            in_buckets.setdefault(bucket, set()).add(action)
    assert in_buckets == {stack["Bucket"]: S3_READ | S3_WRITE, stack["DataBucket"]: S3_READ}


def test_the_bucket_is_encrypted(account, stack):
    found = account("s3").get_bucket_encryption(Bucket=stack["Bucket"])
    [rule] = found["ServerSideEncryptionConfiguration"]["Rules"]
    assert rule["ApplyServerSideEncryptionByDefault"]["SSEAlgorithm"] == "AES256"
