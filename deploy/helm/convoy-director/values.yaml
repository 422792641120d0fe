image:
  repository: ""  # required: where you pushed the image that the Dockerfile builds
  tag: ""  # by default the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Required: the HOST:PORT that sites and users dial. It is in the Director's certificate and in
# every invitation, so it cannot change later. The Service listens on its port.
address: ""
listenPort: 50051  # within the pod
service:
  type: LoadBalancer  # it must pass TCP through, since TLS ends at the Director
  annotations: {}
  loadBalancerSourceRanges: []

# The content of director.yaml.
config:
  settings: {}

# Files to put beside it, by name: the module that loads private attributes.
files: {}

# Holds the federation's authority and every run. It outlives `helm uninstall`.
storage:
  size: 50Gi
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
