groups:
  - name: podlane
    rules:
      - alert: PodlaneNotReady
        expr: podlane_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The agent on {{ $labels.node }} is not ready. Run `podlane doctor` there.
      - alert: PodlaneAwsNodeReturned
        expr: podlane_problem{reason="AwsNodeReturned"} == 1
        labels: {severity: critical}
        annotations:
          summary: aws-node runs beside podlane on {{ $labels.node }}, and no pod can start. Run `podlane migrate`.
      - alert: PodlaneProblem
        expr: podlane_problem{reason!~"AwsNode.*|MaxPodsMismatch"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.reason }} on {{ $labels.node }}. Run `podlane status` there."
      - alert: PodlanePodsCannotStart
        expr: increase(podlane_add_failures_total[10m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Pods on {{ $labels.node }} get no network: {{ $labels.reason }}."
      - alert: PodlaneEc2Throttled
        expr: sum(rate(podlane_ec2_throttled_total[10m])) / sum(rate(podlane_ec2_calls_total[10m])) > 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: EC2 throttles more than a fifth of podlane's calls. Use prefixes, or keep more addresses warm.
      - alert: PodlaneFlowTableFilling
        expr: podlane_flows / podlane_flows_limit > 0.8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The flow table on {{ $labels.node }} is over 80% full. Raise datapath.maxFlows.
      - alert: PodlaneConnectionsRefused
        expr: rate(podlane_drops_total{reason=~"flow-table-full|no-free-port"}[5m]) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.node }} refuses new connections: {{ $labels.reason }}. Run `podlane drops` there."
      - alert: PodlaneMaxPodsMismatch
        expr: podlane_max_pods_mismatch == 1
        for: 1h
        labels: {severity: info}
        annotations:
          summary: kubelet's max pods on {{ $labels.node }} is not the node's real room. Run `podlane doctor` there.
