# The agents show the names of pods, workloads and policies only to a client whose token has this right.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: podlane-metrics-reader
  labels:
    {{- include "podlane.labels" . | nindent 4 }}
rules:
  - nonResourceURLs: [/metrics]
    verbs: [get]
{{- if .Values.monitoring.podMonitor }}
---
# The PodMonitor sends this account's token. It travels without TLS, so the account has no other right.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: podlane-metrics
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "podlane.labels" . | nindent 4 }}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/service-account-token
metadata:
  name: podlane-metrics
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "podlane.labels" . | nindent 4 }}
  annotations:
    kubernetes.io/service-account.name: podlane-metrics
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: podlane-metrics-reader
  labels:
    {{- include "podlane.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: podlane-metrics-reader
subjects:
  - kind: ServiceAccount
    name: podlane-metrics
    namespace: {{ .Release.Namespace }}
{{- end }}
