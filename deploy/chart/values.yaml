image:
  # Where you pushed the image that `cargo xtask dist` made.
  repository: localhost/podlane
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The agent's settings file. A change to snat, mtu, datapath, services, policy, cni, ipFamily,
# otherFamilyEgress, podSecurityGroups or multiNic rolls out node by node. Any other change reaches
# the running agents, with no restart.
# Every key is shown below, with its default unless it is marked as an example.
settings: {}
  #  clusterName: prod              # Example. Tags the ENIs. By default, the instance's tags name it.
  #  ipFamily: ipv4                 # Or ipv6, or dual.
  #  otherFamilyEgress: false       # True by default with ipv6.
  #  logLevel: info
  #  connectionLog:
  #    records: none
  #    perSecond: 100
  #    otlpEndpoint: http://localhost:4318    # Example. An OpenTelemetry collector.
  #  traffic:
  #    enabled: true                # Count bytes by workload and peer.
  #    openCostMetrics: false
  #  eniTags: {team: platform}      # Example.
  #  cooldownSeconds: 30            # How long an address rests between two pods.
  #  maxPods: default_enis * (ips_per_eni - 1) + 2    # Example. A number, or a CEL expression.
  #  pool:
  #    adaptive: true               # Follow recent demand, in place of one of these targets:
  #    # warmIps: 5
  #    # warmEnis: 1
  #    # warmPrefixes: 1
  #    minimumIps: 0
  #    maxIps: 100                  # Example.
  #    maxEnis: 4                   # Example. It counts the primary.
  #    prefixDelegation: false
  #    customNetworking: false      # Take the subnet and security groups from an ENIConfig.
  #    subnetDiscovery: true        # Also use subnets tagged kubernetes.io/role/cni.
  #    subnets: []
  #    securityGroups: []
  #    reservedNetworks: []         # Hold an ENI for these even without their pods.
  #    enaExpress: tcp              # Example. Or tcp-and-udp, or disabled. By default as on the primary ENI.
  #    enaQueues: 16                # Example.
  #    connectionTracking: {tcpSeconds: 3600, udpStreamSeconds: 180, udpSeconds: 30}    # Example.
  #  networks:                      # Example. The first that matches a pod's namespace applies.
  #    - name: pci
  #      namespaces: {names: [payments], labels: {tier: pci}}
  #      subnets: [subnet-0123456789abcdef0]    # Or {tags: {KEY: VALUE}}.
  #      securityGroups: [sg-0123456789abcdef0]
  #  encryption: optional           # With required, a node whose traffic Nitro cannot encrypt takes no pod.
  #  profiles:                      # Example. The first that matches a node applies.
  #    - name: batch
  #      match:
  #        labels: {pool: batch}
  #        labelExpressions: [{key: tier, operator: In, values: [low]}]
  #        taints: [{key: dedicated, value: batch, effect: NoSchedule}]
  #        ec2Tags: {team: data}
  #        instanceTypes: [m5.*]
  #      pool: {warmIps: 2}
  #  snat:
  #    enabled: true
  #    exclude: []                  # Ranges outside the VPC that see pods' own addresses.
  #    portRange: 1024-65535
  #    randomizePorts: true
  #  mtu:
  #    eni: 9001
  #    pod: 9001                    # By default the ENI's, less the overhead.
  #    overhead: 0
  #    paths: {10.100.0.0/16: 8500} # Example. Outside the VPC the default is 1500.
  #  datapath:
  #    fastPath: auto               # Skip the stack unless a firewall rule could apply.
  #    stackRanges: []
  #    routers: [{namespace: vpn, labels: {role: gateway}, sources: [192.168.7.0/24]}]    # Example.
  #    maxFlows: 250000
  #  services:
  #    mode: hybrid                 # Or kube-proxy, or ebpf.
  #  policy:
  #    mode: enforce                # Or audit, strict or off.
  #    dnsServers: [10.100.0.53]    # Example. Further resolvers to trust, or Services as NAMESPACE/NAME.
  #    dnsGraceSeconds: 60          # How long an answer counts after its TTL.
  #  podSecurityGroups:
  #    enabled: false               # It needs EKS's VPC resource controller.
  #    mode: strict                 # Or standard.
  #  multiNic: false
  #  cni:
  #    chain: [{type: tuning}]      # Example. Each plugin must be on the node.
  #    vethPrefix: eni
  #    bandwidth: false             # Enforce pods' bandwidth annotations.
  #    disableIpv6: false
  #    annotatePodIp: false
  #  capacity:
  #    taint: true                  # Taint a node that has no address left.
  #    taintKey: status-taint.cluster-autoscaler.kubernetes.io/podlane-addresses
  #    advertise: false
  #    startupTaint: podlane.io/not-ready
  #    returnPods: true
  #    reserve: 1

# The API server's URL. If empty, the agent takes it from kubelet's kubeconfig.
clusterEndpoint: ""

# Variables for the agent, such as aws-node's WARM_IP_TARGET or the AWS SDK's own.
env: {}
# ConfigMaps and Secrets that hold more of them.
envFrom: []

# For the agent's pod and container, such as the file that AWS_CA_BUNDLE names.
extraVolumes: []
extraVolumeMounts: []

serviceAccount:
  # For IRSA, set eks.amazonaws.com/role-arn here.
  annotations: {}

# ValidatingAdmissionPolicies that confine each agent to podlane's own part of its own Node. Without
# them, agents get no right to delete pods, and settings.capacity.returnPods is off.
ownNodePolicy:
  enabled: true

# Defines EKS's ApplicationNetworkPolicy, the NetworkPolicy that takes domain names, unless the cluster has
# it. The definition outlasts an uninstall, since deleting it would delete every such policy.
applicationNetworkPolicy:
  enabled: false

# A priority level of the API server's for the agents alone, so that they cannot crowd others out.
flowSchema:
  enabled: true
  # Its nominalConcurrencyShares. Kubernetes' own levels have 245 between them.
  shares: 30

# One pod for the cluster. It keeps new pods off nodes whose agent is not ready, and lets
# system-critical pods onto full nodes.
watchdog:
  enabled: true

# Helm hooks, which Argo CD and Flux run too. Each is a Job on the host's network.
checks:
  # Refuse an upgrade whose settings or variables the new agent would refuse, before anything changes.
  beforeUpgrade: true
  # Refuse an uninstall while podlane still serves a node.
  beforeUninstall: true

# A MutatingAdmissionPolicy that makes pods request podlane.io/address, so that the scheduler
# counts addresses. Turn on settings.capacity.advertise first, and wait until the nodes show it.
addressInjection:
  enabled: false
  # The namespaces whose pods are changed. If empty, those labelled podlane.io/inject-address=true.
  namespaceSelector: {}

resources:
  requests:
    cpu: 25m
    # The kernel counts the maps against the container. This covers a full flow table of the default size.
    memory: 160Mi

# How many nodes a rolling update changes at a time: a number, or a percentage.
maxUnavailable: 1
# How long an updated agent must stay ready before the rollout goes on.
minReadySeconds: 5

nodeSelector: {}
# The chart adds to each term that Fargate, hybrid and Auto Mode nodes are left out.
affinity: {}
tolerations:
  - operator: Exists
priorityClassName: system-node-critical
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
  # The URL of a copy of docs/alerts.md, for the alerts' runbook_url. A published chart has its release's.
  runbookUrl: ""

# Runs `podlane uninstall` on every node in place of the agent. A pod is ready once its node is clean.
cleanup:
  enabled: false
  # Also clean nodes that still have pods, which lose their network.
  force: false
  # Leave the ENIs attached, for aws-node to adopt.
  keepEnis: false
