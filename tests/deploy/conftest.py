"""An AWS account in moto, inside this process, with infra/stack.yaml applied."""

import os

import pytest

from tests.deploy import files


@pytest.fixture(scope="module")
def account(tmp_path_factory):
    """Makes clients. Nothing of the user's is in sight: no credentials, endpoint, key or token."""
    home = tmp_path_factory.mktemp("home")
    region = files.cluster_config("aws.yaml")["provider"]["region"]
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("AWS_", "RAY_AUTH_", "RAY_UP_")) or name == "TEST_SERVER_MODE":
                patch.delenv(name)
        for name, value in {
            "HOME": str(home),
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": region,
            "AWS_EC2_METADATA_DISABLED": "true",
            "MOTO_EC2_LOAD_DEFAULT_AMIS": "false",
        }.items():
            patch.setenv(name, value)
        patch.setattr("tempfile.tempdir", str(home))

        import boto3
        from moto import mock_aws

        with mock_aws():
            yield boto3.client


@pytest.fixture(scope="module")
def stack(account):
    """The stack's outputs, and its resources' ids, by their names in the template."""
    ec2, cloudformation = account("ec2"), account("cloudformation")
    image = ec2.register_image(Name="machine")["ImageId"]
    account("ssm").put_parameter(Name="/test/image", Value=image, Type="String")
    # moto lacks AWS's own parameter, and looks the default up even when another is given.
    default_image = files.template()["Parameters"]["MachineImage"]["Default"]
    template = files.STACK.read_text().replace(default_image, "/test/image")
    given = {"SshCidr": "203.0.113.7/32", "DataBucket": "photos"}
    cloudformation.create_stack(
        StackName="raycap",
        TemplateBody=template.replace("!Select [!Ref Zone,", "!Select [0,"),  # moto needs a number.
        Parameters=[{"ParameterKey": key, "ParameterValue": value} for key, value in given.items()],
        Capabilities=["CAPABILITY_NAMED_IAM"],
    )
    [made] = cloudformation.describe_stacks(StackName="raycap")["Stacks"]
    resources = cloudformation.describe_stack_resources(StackName="raycap")["StackResources"]
    ids = {one.get("LogicalResourceId"): one.get("PhysicalResourceId") for one in resources}

    for name, resource in files.template()["Resources"].items():
        if resource.get("Properties", {}).get("MapPublicIpOnLaunch"):  # moto leaves this out.
            ec2.modify_subnet_attribute(SubnetId=ids[name], MapPublicIpOnLaunch={"Value": True})
    return given | ids | {one["OutputKey"]: one["OutputValue"] for one in made["Outputs"]}
