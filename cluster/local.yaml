# Your own machines, for `ray up`. Each needs Docker, rsync and the image of infra/Dockerfile.
# Fill in the addresses, the user and the key, and choose a volume. See docs/scaling.md.
cluster_name: raycap
auth_mode: token

provider:
  type: local
  head_ip: HEAD_ADDRESS
  worker_ips: [WORKER_ADDRESS_1, WORKER_ADDRESS_2]

auth:
  ssh_user: USER
  ssh_private_key: ~/.ssh/raycap  # It is copied to the head, so make one for this alone.

docker:
  image: localhost/raycap:ray-2.61.0
  container_name: raycap
  pull_before_run: false
  run_options:
    - --ulimit=nofile=65536:65536
    - --env=NVIDIA_VISIBLE_DEVICES=all
    - --env=NVIDIA_DRIVER_CAPABILITIES=compute,utility
    # Keep one of these: a folder that all the machines share, or each one's S3 credentials.
    - --volume=/shared:/shared
    # - --volume=$HOME/.aws:/home/ray/.aws:ro

head_start_ray_commands:
  - ray stop
  # Autoscaler v2 waits until the provider lists the head, and only v1 enters it in that list.
  - >-
    RAY_enable_autoscaler_v2=0
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
