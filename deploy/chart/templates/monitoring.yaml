{{- with .Values.monitoring }}
{{- if .podMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "podlane.monitoringMetadata" $ | nindent 2 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: podlane
  podMetricsEndpoints:
    - port: http
      # A series' own label `pod` would otherwise be replaced by the name of the agent's pod.
      honorLabels: true
      authorization:
        credentials: {name: podlane-metrics, key: token}
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
    # aws-node's series. The pod does not declare their port: on the host's network that would make
    # it a host port, and the scheduler would keep podlane and aws-node apart.
    - port: http
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
        - {sourceLabels: [__address__], regex: "(.+):[0-9]+", targetLabel: __address__, replacement: "$1:61678"}
{{- end }}
{{- if .alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "podlane.monitoringMetadata" $ | nindent 2 }}
spec:
  {{- /* A link must be absolute, so without a URL the alerts only name their page. */}}
  {{- $runbook := .runbookUrl | empty | ternary "runbook: docs/alerts.md" (printf "runbook_url: %s" .runbookUrl) }}
  {{- $.Files.Get "files/alerts.yaml" | replace "runbook: docs/alerts.md" $runbook | nindent 2 }}
{{- end }}
{{- if .dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: podlane-dashboard
  namespace: {{ $.Release.Namespace }}
  labels:
    {{- include "podlane.labels" $ | nindent 4 }}
    grafana_dashboard: "1"
data:
  podlane.json: |
    {{- $.Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
{{- end }}
