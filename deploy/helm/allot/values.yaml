image:
  # Build it from the project's Dockerfile, and push it where your nodes can pull it.
  repository: allot
  # The default is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# The cluster file. A change reaches the server within about a minute of `helm upgrade`, with no restart.
cluster: {}
# Remove whatever that file leaves out, changes made with the command line included.
prune: false

# The server may make, bind and delete pods only in the namespaces that `cluster` gives to workspaces, and in these.
# They must exist.
extraNamespaces: []

# SQLite, on a volume.
storage:
  size: 20Gi
  className: ""
  existingClaim: ""

# With a Secret that holds a postgres:// URL, the state is there instead, and standbys take over from a leader that fails.
postgres:
  secretName: ""
  secretKey: url
  replicas: 2

# A Secret whose key `token` is the administrator's token. By default the chart makes one and keeps it across upgrades.
tokenSecretName: ""

# A Secret of type kubernetes.io/tls. A renewed certificate is taken up with no restart. By default the chart makes a
# self-signed one and keeps it across upgrades, and clients know it by its fingerprint.
tlsSecretName: ""
# Serve plain HTTP instead, as behind a proxy or in a mesh that encrypts.
plainHttp: false

service:
  type: ClusterIP
  port: 7700

# How application masters reach the server. The default is its Service. With TLS, the certificate must be for this name.
jobUrl: ""

# Threads that plan, each on its own copy of the state.
planners: 1

# Make offers to Mesos frameworks, on port 5050 of the Service.
mesos:
  enabled: false
  order: fair
  offerTimeout: 30s

# Refuse pods that would get GPUs without going through allot.
admissionPolicy:
  enabled: false
  # Add the namespace of whatever else needs to see all of a node's GPUs, such as an exporter.
  exemptNamespaces: [kube-system, gpu-operator, gpu-operator-resources, nvidia-gpu-operator, nvidia-device-plugin, nvidia-dra-driver-gpu]

# A pod on each node that measures CPUs and links, for the `delay` and `dacs` placements.
probe:
  enabled: false
  # How often each figure is measured, and the most that one measurement of bandwidth moves.
  every: 1h
  mostBytes: 32Mi
  # A Secret whose key `token` is the probes' token. By default the chart makes one.
  tokenSecretName: ""
  # The default is the server's Service. With TLS, the certificate must be for this name.
  serverUrl: ""
  # The key of `tlsSecretName` that holds its authority's certificate. Empty for a public authority.
  caKey: ca.crt
  # A CPU limit would be measured in place of the node.
  resources:
    requests: {cpu: 10m, memory: 32Mi}
  nodeSelector: {}
  tolerations: [{operator: Exists, effect: NoSchedule}]
  extraVolumes: []
  extraVolumeMounts: []

monitoring:
  # The Prometheus that scrapes NVIDIA's DCGM exporter and the node exporter, for GPU, disk and network figures.
  prometheusUrl: ""
  # Instead, for a URL with a password in it: a Secret with the key `url`.
  prometheusSecretName: ""
  # A file with a bearer token for it. The server's own is /var/run/secrets/kubernetes.io/serviceaccount/token.
  prometheusTokenFile: ""
  # A Secret whose key `token` opens /metrics, and nothing else.
  tokenSecretName: ""

# Let the server fetch the log files that a kubelet has rotated before they were copied. That takes `get nodes/proxy`,
# with which an account can also run commands in every pod of the cluster.
readRotatedLogs: false

# Let the server make pods in its own namespace, by which it asks an autoscaler for nodes. `node_pools` in `cluster` imply it.
autoscaling: false

# Name no uid. This is found out by itself, except under `helm template`.
openShift: false

# Install a PodGroup resource, for operators that emit one. Leave it off where scheduler-plugins has installed its own.
podGroupCrd: false

resources:
  requests: {cpu: 250m, memory: 256Mi}
priorityClassName: ""
nodeSelector: {}
tolerations: []
extraVolumes: []
extraVolumeMounts: []
