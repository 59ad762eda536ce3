{{- if and .Values.watchdog.enabled (not .Values.cleanup.enabled) }}
# The watchdog notes here how many nodes wait for addresses, and those nodes pace their calls to EC2 by it.
apiVersion: v1
kind: ConfigMap
metadata:
  name: podlane-fleet
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "podlane.labels" . | nindent 4 }}
{{- range $account, $verb := dict "podlane" "get" "podlane-watchdog" "patch" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: podlane-fleet-{{ $verb }}
  namespace: {{ $.Release.Namespace }}
  labels:
    {{- include "podlane.labels" $ | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [podlane-fleet]
    verbs: [{{ $verb }}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: podlane-fleet-{{ $verb }}
  namespace: {{ $.Release.Namespace }}
  labels:
    {{- include "podlane.labels" $ | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: podlane-fleet-{{ $verb }}
subjects:
  - kind: ServiceAccount
    name: {{ $account }}
    namespace: {{ $.Release.Namespace }}
{{- end }}
{{- end }}
