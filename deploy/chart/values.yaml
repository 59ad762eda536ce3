image:
  # Where you pushed the image that `cargo xtask dist` made.
  repository: localhost/podlane
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The agent's settings file. A change to snat, mtu, datapath, services or cni rolls out node by
# node. Any other change reaches the running agents, with no restart.
settings: {}

# The API server's URL. If empty, the agent takes it from kubelet's kubeconfig.
clusterEndpoint: ""

# Variables for the agent, such as aws-node's WARM_IP_TARGET or the AWS SDK's own.
env: {}

serviceAccount:
  # For IRSA, set eks.amazonaws.com/role-arn here.
  annotations: {}

# ValidatingAdmissionPolicies that confine each agent to podlane's own part of its own Node. Without
# them, agents get no right to delete pods, and settings.capacity.returnPods is off.
ownNodePolicy:
  enabled: true

# One pod for the cluster. It keeps new pods off nodes whose agent is not ready, and lets
# system-critical pods onto full nodes.
watchdog:
  enabled: true

# A MutatingAdmissionPolicy that makes pods request podlane.io/address, so that the scheduler
# counts addresses. Turn on settings.capacity.advertise first, and wait until the nodes show it.
addressInjection:
  enabled: false
  # The namespaces whose pods are changed. If empty, those labelled podlane.io/inject-address=true.
  namespaceSelector: {}

resources:
  requests:
    cpu: 25m
    memory: 64Mi

# How many nodes a rolling update changes at a time: a number, or a percentage.
maxUnavailable: 1
# How long an updated agent must stay ready before the rollout goes on.
minReadySeconds: 5

nodeSelector: {}
podAnnotations: {}
podLabels: {}

# Where the container runtime looks for CNI plugins and their configuration.
cniBinDir: /opt/cni/bin
cniConfDir: /etc/cni/net.d

monitoring:
  # These two need the Prometheus operator.
  podMonitor: false
  alerts: false
  # Labels by which your Prometheus selects them.
  labels: {}
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard: false

# Runs `podlane uninstall` on every node in place of the agent. A pod is ready once its node is clean.
cleanup:
  enabled: false
  # Also clean nodes that still have pods, which lose their network.
  force: false
  # Leave the ENIs attached, for aws-node to adopt.
  keepEnis: false
