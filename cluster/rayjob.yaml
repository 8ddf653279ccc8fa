# One run on Kubernetes, for KubeRay 1.6 or later. See docs/scaling.md.
# envsubst fills in IMAGE, BUCKET and ROLE_ARN.
#
# On EKS, ROLE_ARN is a role of yours that the two service accounts below may assume. Attach the
# policy raycap-use-bucket of infra/stack.yaml to it, and raycap-read-data if you named a DataBucket.
# Elsewhere, give the containers S3 credentials from a Secret.

# Two accounts, since KubeRay lets the head's account change the cluster's pods.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: raycap-head
  annotations:
    eks.amazonaws.com/role-arn: ${ROLE_ARN}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: raycap-worker
  annotations:
    eks.amazonaws.com/role-arn: ${ROLE_ARN}
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: raycap
spec:
  entrypoint: >-
    python /opt/raycap/jobs/run.py s3://${BUCKET}/shards --storage s3://${BUCKET}/runs
    --recipe large --name large
  backoffLimit: 2  # Each try gets a new cluster, and resumes.
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 300
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 300
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams:
        num-cpus: "0"
        disable-usage-stats: "true"
      template:
        metadata:
          labels: &run {raycap-run: raycap}
        spec:
          serviceAccountName: raycap-head
          restartPolicy: Never
          securityContext:
            runAsNonRoot: true
          containers:
            - name: ray
              image: ${IMAGE}
              env:
                # The groups below. Ray does not tell a job what its cluster can grow to.
                - name: RAYCAP_NODES
                  value: "[{CPU: 7, count: 8}, {CPU: 44, GPU: 4, count: 1}]"
              resources:
                # The job's driver holds the encoder and the validation features.
                requests: {cpu: "2", memory: 16Gi}
                limits: {memory: 16Gi}
    workerGroupSpecs:
      # Each pod leaves room for Kubernetes on a machine with 8 CPUs and 32 GB.
      - groupName: cpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            # Traffic between zones is slower and is billed. Give the head a nodeSelector if only
            # some of your zones have GPUs. If your nodes have no zone label, delete both affinities.
            affinity: &heads_zone
              podAffinity:
                requiredDuringSchedulingIgnoredDuringExecution:
                  - labelSelector: {matchLabels: *run}
                    topologyKey: topology.kubernetes.io/zone
            serviceAccountName: raycap-worker
            restartPolicy: Never
            securityContext:
              runAsNonRoot: true
            containers:
              - name: ray
                image: ${IMAGE}
                resources:
                  limits: {cpu: "7", memory: 26Gi}
      # Four GPUs in one pod, where gradients need not cross the network.
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 1
        rayStartParams: {}
        template:
          spec:
            affinity: *heads_zone
            serviceAccountName: raycap-worker
            restartPolicy: Never
            securityContext:
              runAsNonRoot: true
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray
                image: ${IMAGE}
                resources:
                  limits: {cpu: "44", memory: 170Gi, nvidia.com/gpu: "4"}
