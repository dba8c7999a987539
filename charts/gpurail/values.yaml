# Built from the Dockerfile in gpurail's repository, and pushed where your nodes can pull it.
image: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# As on the nodes.
kubeletDir: /var/lib/kubelet
cdiDir: /var/run/cdi
sysfs: /sys

# The text of a site's config.toml, such as a [pairing] table.
config: ""

# Keep it to the GPU nodes, such as with nvidia.com/gpu.present: "true".
nodeSelector: {}
tolerations:
- operator: Exists
priorityClassName: system-node-critical
resources:
  requests: {cpu: 10m, memory: 96Mi}
  limits: {cpu: 500m, memory: 192Mi}

# For a node whose pods reach the API server only by the host's network.
hostNetwork: false
env: []
volumes: []
volumeMounts: []
