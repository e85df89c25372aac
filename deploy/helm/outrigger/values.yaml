# The image that you have built from the Dockerfile, with its tag. Required.
image: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# The text of the model file. Required; give it with --set-file model=FILE.
model: ""

# How many ranks share the data. The number decides the model, and is fixed for the job's life.
ranks: 2

data:
  # A PersistentVolumeClaim that all trainers can read. It is mounted at /data.
  claim: ""
  # Files, folders or globs, relative to /data. The training data is required.
  train: []
  test: []

# A job needs at least one of these two places for its model.
output:
  # A ReadWriteMany PersistentVolumeClaim. The trainers write to the folder with the release's name.
  claim: ""
  # A prefix in an object store, as s3://BUCKET/PREFIX, for the checkpoints and the model.
  url: ""

trainers:
  # How many pods compute the ranks. It may change with `helm upgrade`. 0 means one for each rank.
  workers: 0
  # Further flags of `outrigger train`, such as "--num_passes=3".
  args: []
  # The GPUs of each pod, and the name of their resource.
  gpus: 0
  gpuResource: nvidia.com/gpu
  resources: {}
  nodeSelector: {}
  nodeAffinity: {}
  tolerations: []

pservers:
  # An upgrade may raise this number freely. Without output.url, it may lower it by one at a time.
  count: 2
  # Further flags of `outrigger pserver`.
  args: []
  # With "required", no two pservers share a node. With "preferred", they may if nodes are scarce.
  spread: required
  volume:
    # With "claim", each pserver has a PersistentVolumeClaim, which outlasts its pods and the release.
    # With "emptyDir", a pserver's folder ends with its pod, and the job needs output.url.
    kind: claim
    size: 10Gi
    # The default is the cluster's default class.
    storageClass: ""
  resources: {}
  nodeSelector: {}
  nodeAffinity: {}
  tolerations: []

serve:
  # How many pods of `outrigger serve` follow the job. They need output.url, and outlast the job.
  replicas: 0
  # Further flags of `outrigger serve`.
  args: []
  resources: {}
  nodeSelector: {}
  tolerations: []

# A Secret of your own with the key "token". By default the chart makes one, and keeps it on upgrades.
tokenSecret: ""

# How often one pserver or trainer may crash before the job fails. Evictions and deletions do not count.
maxRestarts: 3
# How many seconds a process waits for a missing one. Kubernetes may hold a replacement back for 600.
reconnectTimeout: 900
# A process that answers no probe for about this many seconds is killed and replaced.
frozenTimeout: 60

# Use "::" in a cluster that has only IPv6.
listenAddress: 0.0.0.0

rdma:
  # The resource of your RDMA device plugin, such as rdma/hca. If it is set, the job uses RDMA.
  resource: ""
  count: 1

# These apply to all pods, and have Kubernetes's own form.
env: []
envFrom: []
volumes: []
volumeMounts: []
podAnnotations: {}
serviceAccountName: ""
priorityClassName: ""
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
