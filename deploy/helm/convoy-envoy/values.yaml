image:
  repository: ""  # required: where you pushed the image that the Dockerfile builds
  tag: ""  # by default the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Required: a Secret with the site's invitation under the key `invitation`. It is used at the first
# start, and again only when it holds a new invitation.
invitationSecret: ""

# The content of envoy.yaml: the settings, and under the site's name its private attributes.
config:
  settings: {}

# Files to put beside it, by name: the module that loads private attributes.
files: {}

# Holds the site's key and its part of each run. It outlives `helm uninstall`.
storage:
  size: 20Gi
  className: ""

# For a GPU, add `limits: {nvidia.com/gpu: 1}`.
resources:
  requests:
    cpu: "1"
    memory: 2Gi
sharedMemory: 1Gi  # /dev/shm, through which data loaders' processes pass batches

# Data, as in a pod's and a container's spec.
volumes: []
volumeMounts: []
env: []

logFormat: json
monitoringPort: 9464

podAnnotations: {}
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch  # or each start would open the keys to the group
  seccompProfile:
    type: RuntimeDefault
runtimeClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
