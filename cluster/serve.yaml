# The caption server on a Ray cluster, with replicas that follow the load. See docs/serving.md.
#   serve deploy cluster/serve.yaml
proxy_location: EveryNode
http_options:
  # Behind a load balancer or in Kubernetes, write 0.0.0.0. Requests then need a token: the
  # nodes' RAYCAP_TOKEN, or else a new one, which each replica prints in its log.
  host: 127.0.0.1
  port: 8000
applications:
  - name: raycap
    route_prefix: /
    import_path: raycap.web.server.deployment:application
    args:
      model: s3://YOUR-BUCKET/runs/default  # Or hf://OWNER/NAME, or a path that all nodes see.
      batch_size: 16
      max_requests: 64
      max_upload_mb: 20
      allow_host: []  # Without a token: the names under which a proxy offers the server.
    deployments:
      - name: captioner
        ray_actor_options:
          num_cpus: 2
          num_gpus: 0  # With 1, or a fraction, the model runs on the GPU.
        autoscaling_config:
          min_replicas: 1
          max_replicas: 8
          # Well below max_requests, so that replicas are added before requests are refused.
          target_ongoing_requests: 12
          upscale_delay_s: 10
          downscale_delay_s: 300
