# A Hugging Face model id, or a folder under /models.
model: HuggingFaceTB/SmolLM2-135M-Instruct
# Flags for both kinds of worker, such as --max-model-len=32768. The two must agree on most flags.
workerArgs: []

# No image is published. Build one from deploy/Dockerfile, and push it to your own registry.
image:
  repository: ""
  tag: cpu
  pullPolicy: IfNotPresent
  pullSecrets: [] # such as [{name: my-registry}]

# The volume that workers mount at /models, which is also the Hugging Face cache. With neither
# `source` nor `size`, each pod downloads the model into a folder that is deleted with the pod.
modelVolume:
  source: {} # any volume, such as {persistentVolumeClaim: {claimName: models}}
  size: "" # or make a ReadWriteMany claim of this size, such as 500Gi
  storageClass: ""

# The disk tier of the KV cache. Its files reveal prompts to whoever can read them. With neither
# `hostPath` nor `source`, each pod has a folder of its own, which is deleted with the pod.
kvDiskCache:
  sizeGib: 0 # for all the workers that share a folder; 0 turns the tier off
  hostPath: "" # a folder on each node, which the node's workers share, such as /mnt/nvme/kvrelay
  source: {} # or any volume, such as {persistentVolumeClaim: {claimName: kv}}

secrets:
  # A Secret of your own, in place of the chart's. It needs api-key, cluster-token and
  # redis-password (or redis-url, without the built-in Redis), and may have hf-token.
  existingSecret: ""
  apiKey: "" # generated if empty, like the cluster token and Redis's password
  hfToken: ""
  redisUrl: "" # for a Redis of your own

# Keeps the Responses API's responses in Redis, for previous_response_id and background.
responseStore:
  ttlSeconds: 0 # With 0, no prompt or reply is stored.
  # Nothing more is stored while Redis uses this much. Give redis.resources a quarter more.
  sizeMib: 200

logFormat: json
drainSeconds: 60 # how long a stopping pod has to finish its requests
startupSeconds: 3600 # how long a worker may take to download and load the model

gateway:
  replicas: 1
  # No other pod can take over a gateway's connections, so it gets longer to finish them. It exits
  # as soon as they have ended. If drainSeconds above is higher, that applies.
  drainSeconds: 600
  args: []
  env: []
  resources: {requests: {cpu: 500m, memory: 256Mi}}
  pod: {} # further fields of the pod's spec, such as nodeSelector, tolerations or affinity
  podAnnotations: {}
  securityContext: {} # overrides; by default there are no capabilities, and the root is read-only
  disruptionBudget: {enabled: true, maxUnavailable: 1} # pods that a node's drain may take at once
  serviceType: ClusterIP
  autoscaling: {enabled: false, minReplicas: 1, maxReplicas: 4, target: 200} # open requests per pod

router:
  replicas: 2 # If one stops, gateways resume its streams on the other.
  args: []
  env: []
  resources: {requests: {cpu: 500m, memory: 512Mi}}
  pod: {} # Routers prefer different nodes, unless you give topologySpreadConstraints here.
  podAnnotations: {}
  securityContext: {}
  disruptionBudget: {enabled: true, maxUnavailable: 1}
  serviceType: ClusterIP

prefill:
  replicas: 1 # 0 is colocated serving
  tensorParallelSize: 1
  hosts: 1 # pods that share one worker's ranks; more than 1 needs LeaderWorkerSet
  gpu: false # asks for one GPU per rank
  # The host tier of each worker's KV cache. It is added to the memory in `resources`.
  kvOffloadingGib: 0
  # An upgrade starts a new worker before it stops an old one, which needs spare GPUs for one worker.
  # If there are none, set this to false, and the old worker is stopped first.
  surge: true
  args: []
  env: []
  resources: {requests: {cpu: 2, memory: 3Gi}} # for each pod, and sized for the default model
  pod: {}
  podAnnotations: {}
  securityContext: {}
  disruptionBudget: {enabled: true, maxUnavailable: 1}
  autoscaling: {enabled: false, minReplicas: 1, maxReplicas: 4, target: 4} # waiting prompts per worker

decode:
  replicas: 1
  tensorParallelSize: 1
  hosts: 1
  gpu: false
  kvOffloadingGib: 0
  surge: true
  args: []
  env: []
  resources: {requests: {cpu: 2, memory: 3Gi}}
  pod: {}
  podAnnotations: {}
  securityContext: {}
  disruptionBudget: {enabled: true, maxUnavailable: 1}
  autoscaling: {enabled: false, minReplicas: 1, maxReplicas: 4, target: 32} # running requests per worker

redis:
  enabled: true
  image: redis:7
  resources: {requests: {cpu: 100m, memory: 256Mi}}
  pod: {}

networkPolicy:
  enabled: true
  clients: [] # who may reach gateways and routers, as a policy's `from`; empty admits all

# For the Prometheus Operator. Autoscaling needs these metrics, with their namespace and service.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
