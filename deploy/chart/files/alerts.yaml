groups:
  - name: podlane
    rules:
      # The port leaves out the target for aws-node's series. Without `pod`, the alert goes on when
      # one broken pod replaces another.
      - alert: PodlaneAgentDown
        expr: max without (pod) (up{job=~"(.+/)?podlane", instance=~".+:9712"}) == 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: The agent on {{ $labels.node }} does not answer, and no pod can start there.
          runbook: docs/alerts.md#podlaneagentdown
      - alert: PodlaneNotScraped
        expr: absent(up{job=~"(.+/)?podlane", instance=~".+:9712"})
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Prometheus knows of no podlane agent, so no other alert about podlane can fire.
          runbook: docs/alerts.md#podlanenotscraped
      - alert: PodlaneNotReady
        expr: podlane_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The agent on {{ $labels.node }} is not ready. Run `podlane doctor` there.
          runbook: docs/alerts.md#podlanenotready
      - alert: PodlaneAwsNodeReturned
        expr: podlane_problem{reason="AwsNodeReturned"} == 1
        labels: {severity: critical}
        annotations:
          summary: aws-node runs beside podlane on {{ $labels.node }}, and no pod can start. Run `kubectl podlane migrate`.
          runbook: docs/alerts.md#podlaneawsnodereturned
      - alert: PodlaneWatchBehind
        expr: podlane_watch_current == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Changes of {{ $labels.kind }} do not reach {{ $labels.node }}. Run `podlane doctor` there.
          runbook: docs/alerts.md#podlanewatchbehind
      - alert: PodlaneProblem
        expr: podlane_problem{reason!~"AwsNode.*|MaxPodsMismatch|FlowTableCrowded|FastPathOff|ServicesLeftToKubeProxy|WatchBehind"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.reason }} on {{ $labels.node }}. Run `podlane status` there."
          runbook: docs/alerts.md#podlaneproblem
      - alert: PodlanePodsCannotStart
        expr: increase(podlane_add_failures_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Pods on {{ $labels.node }} get no network: {{ $labels.reason }}."
          runbook: docs/alerts.md#podlanepodscannotstart
      - alert: PodlanePodsKeepReturning
        expr: increase(podlane_returned_pods_total[10m]) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} keeps getting pods that it has no address for."
          runbook: docs/alerts.md#podlanepodskeepreturning
      - alert: PodlaneSubnetAlmostFull
        expr: min by (subnet) (podlane_subnet_free_addresses) < 32
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.subnet }} has only {{ $value }} free addresses."
          runbook: docs/alerts.md#podlanesubnetalmostfull
      - alert: PodlaneEc2Throttled
        expr: sum(rate(podlane_ec2_throttled_total[10m])) / sum(rate(podlane_ec2_calls_total[10m])) > 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: EC2 throttles more than a fifth of podlane's calls. Use prefixes, or keep more addresses warm.
          runbook: docs/alerts.md#podlaneec2throttled
      - alert: PodlaneFlowTableFilling
        expr: podlane_flows / podlane_flows_limit > 0.8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The flow table on {{ $labels.node }} is over 80% full. Raise datapath.maxFlows.
          runbook: docs/alerts.md#podlaneflowtablefilling
      - alert: PodlaneFlowTableCrowded
        expr: podlane_problem{reason="FlowTableCrowded"} == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The flow table on {{ $labels.node }} is crowded. Run `podlane status` there.
          runbook: docs/alerts.md#podlaneflowtablecrowded
      - alert: PodlaneFlowsEvicted
        expr: rate(podlane_flow_table_events_total{event="evicted"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} keeps evicting connections from its flow table to make room."
          runbook: docs/alerts.md#podlaneflowsevicted
      - alert: PodlaneConnectionsRefused
        expr: rate(podlane_drops_total{reason=~"flow-table-full|no-free-port|out-of-memory"}[5m]) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.node }} refuses new connections: {{ $labels.reason }}. Run `podlane drops` there."
          runbook: docs/alerts.md#podlaneconnectionsrefused
      - alert: PodlaneAllowanceExceeded
        expr: rate(podlane_ena_allowance_exceeded_total{allowance=~"conntrack|linklocal|pps"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: EC2 keeps dropping packets of {{ $labels.node }} over its {{ $labels.allowance }} allowance.
          runbook: docs/alerts.md#podlaneallowanceexceeded
      - alert: PodlaneMaxPodsMismatch
        expr: podlane_max_pods_mismatch == 1
        for: 1h
        labels: {severity: info}
        annotations:
          summary: kubelet's max pods on {{ $labels.node }} is not the node's real room. Run `podlane doctor` there.
          runbook: docs/alerts.md#podlanemaxpodsmismatch
