image:
  # Required. Build deploy/Dockerfile, and push it where your nodes can pull.
  repository: ""
  # The default is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# The scheduler and the executors get all of this. Pipeline pods get none of it.
storage:
  # Required, such as [s3://lake/events]. A job that names a path outside these is refused.
  # Kafka needs an entry for each broker, such as kafka://broker1:9092, and one for the schema registry.
  roots: []
  # Credentials and endpoints, in a container's syntax.
  env: []
  envFrom: []
  # For a credentials file, or a ReadWriteMany claim that holds a root.
  volumes: []
  volumeMounts: []

# The identity of the scheduler and the executors. It has no rights in Kubernetes.
serviceAccount:
  # Use this account instead of making one.
  existing: ""
  # For a cloud's workload identity.
  annotations: {}

tls:
  # A Secret with ca.crt, tls.crt and tls.key. Without one, the chart makes its own and keeps it across upgrades.
  existingSecret: ""
  # Change this to restart every pod. The chart's own certificates are replaced at the same time.
  generation: 1
  # How long the chart's own certificates last.
  days: 3650

# json or text.
logFormat: json

scheduler:
  resources:
    requests: {cpu: 500m, memory: 2Gi}
    limits: {memory: 2Gi}
  podLabels: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

executor:
  # Unused with autoscaling.
  replicas: 2
  # The CPU limit, rounded up, is --cores. Requests default to the limits.
  resources:
    limits: {cpu: 2, memory: 4Gi}
  # The share of the memory limit that is --memory. That budget sizes the work, and a peak can pass it.
  memoryPercent: 70
  # How long an executor may go on after SIGTERM, for the jobs whose rows it has staged. After that, its tasks run again
  # elsewhere.
  drainSeconds: 300
  # The source of the volume for staged rows, spills and the index cache, such as `ephemeral: {...}`. The default is an emptyDir.
  tmpVolume: {}
  # The disruption budget: how many executors may be evicted at once.
  maxUnavailable: 1
  podLabels: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

# Needs KEDA.
autoscaling:
  enabled: false
  # At least 1: a job waits only 30 seconds for an executor, and a new node takes longer.
  minReplicas: 1
  maxReplicas: 8
  # The pending and running tasks to aim at for each core.
  tasksPerCore: 2
  # The queue empties between a run's steps, so executors are kept this long after they were last needed.
  scaleDownSeconds: 300
  # Topics whose lag also adds executors. An entry can name a TriggerAuthentication in authenticationRef.
  #
  #   - {pipeline: orders, bootstrapServers: "kafka:9092", topic: orders, lagPerExecutor: 1000000}
  kafka: []

networkPolicy:
  enabled: true
  # Peers that may submit jobs, besides the release's own pods. They need the certificate too.
  clients: []
  # Peers that may read the scheduler's /status and /metrics.
  observers:
    - namespaceSelector:
        matchExpressions:
          - {key: kubernetes.io/metadata.name, operator: In, values: [keda, monitoring]}
  # Egress rules for the object store, its token service, Kafka and alert channels. Empty leaves egress open.
  egress: []

# Needs the Prometheus Operator.
serviceMonitor:
  enabled: false
  labels: {}

# A CronJob for each entry, which may also override any of pipelineDefaults.
#
#   clickstream:
#     schedule: "15 * * * *"
#     file: |                    # or --set-file pipelines.clickstream.file=pipeline.yaml
#       name: clickstream
#       ...
pipelines: {}

pipelineDefaults:
  timeZone: Etc/UTC
  suspend: false
  # More options for `cupel run`.
  args: []
  # For ${NAME} in the pipeline file.
  env: []
  envFrom: []
  # After exit 1 or a crash.
  retries: 3
  # For a run with its retries. A run that hung would otherwise hold back all later ones.
  deadlineSeconds: 21600
  # The pod only submits the job and waits.
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 256Mi}
  podLabels: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
