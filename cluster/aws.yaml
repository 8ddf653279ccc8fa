# An autoscaling cluster for `ray up`, on the stack of infra/stack.yaml. See docs/scaling.md.
# Only the region needs your attention: everything else is found by name.
#
# A new account may lack the quotas for these machines. Ask for them, in vCPUs:
#   aws service-quotas request-service-quota-increase --service-code ec2 \
#       --quota-code L-DB2E81BA --desired-value 48  # On-Demand G and VT, for `gpu`.
#   aws service-quotas request-service-quota-increase --service-code ec2 \
#       --quota-code L-34B43A08 --desired-value 64  # Standard Spot, for `cpu`.
# With less, lower `max_workers`, or take a g5.2xlarge, which has one GPU. For more GPUs, take a
# larger machine before a second one.
#
# Give `ray up` the flag --no-config-cache, or it remembers the network of a deleted stack.
# The autoscaler's log says why a machine failed to launch:
#   ray exec cluster/aws.yaml 'tail -n 100 /tmp/ray/session_latest/logs/monitor.*'
cluster_name: raycap  # The head's role may only touch instances that are tagged with this.
auth_mode: token
max_workers: 9
upscaling_speed: 8  # Start a stage's machines together, not in rounds that double.
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false  # A stopped machine's disk is still billed.
  key_pair:
    key_name: raycap  # `ray up` creates it, and writes ~/.ssh/raycap.pem.

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    # 16 GB for the job's driver, which holds the encoder and the validation features.
    resources: {CPU: 0}
    node_config: &machine
      InstanceType: m6i.xlarge
      IamInstanceProfile: {Name: raycap-head}
      # Names the AMI and the security group, and Ray takes the subnets of that group's network.
      # Left to itself, Ray would make a group with SSH open to the world.
      LaunchTemplate: {LaunchTemplateName: raycap, Version: $Latest}
      # One hop reaches the container too, as Ray runs it on the host's network.
      MetadataOptions: {HttpEndpoint: enabled, HttpTokens: required, HttpPutResponseHopLimit: 1}
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeType: gp3, VolumeSize: 200, Encrypted: true, DeleteOnTermination: true}

  cpu:
    min_workers: 0
    max_workers: 8
    resources: {}  # `ray up` looks up the instance type's CPUs, GPUs and memory.
    node_config:
      <<: *machine
      InstanceType: m6i.2xlarge
      IamInstanceProfile: {Name: raycap-worker}
      InstanceMarketOptions: {MarketType: spot}

  gpu:
    # Four GPUs in one machine, where gradients need not cross the network.
    min_workers: 0
    max_workers: 1
    resources: {}
    docker:
      worker_run_options: [--gpus=all]
    node_config:
      <<: *machine
      InstanceType: g5.12xlarge
      IamInstanceProfile: {Name: raycap-worker}

# The image's address holds the account's number, so each machine looks it up, pulls the image and
# gives it a local name. The AWS CLI learns the region from the machine.
initialization_commands:
  - >-
    repository=$(aws ecr describe-repositories --repository-names raycap
    --query 'repositories[0].repositoryUri' --output text)
    && aws ecr get-login-password | docker login --username AWS --password-stdin "${repository%%/*}"
    && docker pull --quiet "$repository:ray-2.61.0"
    && docker tag "$repository:ray-2.61.0" localhost/raycap:ray-2.61.0

docker:
  image: localhost/raycap:ray-2.61.0
  container_name: raycap
  pull_before_run: false
  disable_automatic_runtime_detection: true
  run_options: [--ulimit=nofile=65536:65536]

# The image has everything. Ray's defaults would install a nightly Ray and the newest boto3.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

# `ray up` switches on autoscaler v2 and hands every machine the token.
head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
