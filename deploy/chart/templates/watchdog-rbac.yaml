{{- if dig "watchdog" "enabled" true .Values.AsMap }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: podlane-watchdog
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "podlane.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: podlane-watchdog
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "podlane.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: podlane-watchdog
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "podlane.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: podlane-watchdog
subjects:
  - kind: ServiceAccount
    name: podlane-watchdog
    namespace: {{ .Release.Namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: podlane-watchdog
  labels:
    {{- include "podlane.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch, patch]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: podlane-watchdog
  labels:
    {{- include "podlane.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: podlane-watchdog
subjects:
  - kind: ServiceAccount
    name: podlane-watchdog
    namespace: {{ .Release.Namespace }}
{{- if .Values.ownNodePolicy.enabled }}
---
{{ include "podlane.policyHead" (dict "root" . "name" "podlane-watchdog" "account" "podlane-watchdog" "operation" "UPDATE" "resources" "nodes") }}
  variables:
    - name: oldTaints
      expression: oldObject.?spec.?taints.orValue([])
    - name: newTaints
      expression: object.?spec.?taints.orValue([])
  validations:
    # The status needs no check, since it can be changed only through nodes/status.
    - expression: |-
        {{- include "podlane.unchangedExcept" (list "metadata" "k == 'managedFields'") | nindent 8 }} &&
        {{- include "podlane.unchangedExcept" (list "spec" "k == 'taints'") | nindent 8 }} &&
        variables.newTaints.all(t, t in variables.oldTaints || {{ include "podlane.isTaint" "podlane-agent-is-down" }}) &&
        variables.oldTaints.all(t, t in variables.newTaints || {{ include "podlane.isTaint" "podlane-agent-is-down" }})
      message: podlane's watchdog may only add and remove its own taint
      reason: Forbidden
{{- end }}
{{- end }}
