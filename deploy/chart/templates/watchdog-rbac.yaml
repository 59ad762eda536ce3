{{- if and .Values.watchdog.enabled (not .Values.cleanup.enabled) }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: podlane-watchdog
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "podlane.labels" . | nindent 4 }}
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
  - apiGroups: [""]
    resources: [pods]
    # It never gets the right to change pods without the policy that confines it.
    verbs: [list, watch{{ if .Values.ownNodePolicy.enabled }}, patch{{ end }}]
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
        variables.oldTaints.all(t, t in variables.newTaints) &&
        variables.newTaints.all(t, t in variables.oldTaints || ({{ include "podlane.isOwnTaint" . }} &&
          t.key == 'status-taint.cluster-autoscaler.kubernetes.io/podlane-agent-not-ready'))
      message: podlane's watchdog may only add its own taint
      reason: Forbidden
---
{{ include "podlane.policyHead" (dict "root" . "name" "podlane-watchdog-pods" "account" "podlane-watchdog" "operation" "UPDATE" "resources" "pods") }}
  validations:
    # The API server itself raises the generation, and lets nobody remove a toleration.
    - expression: |-
        oldObject.spec.?priority.orValue(0) >= 2000000000 && oldObject.spec.?nodeName.orValue('') == '' &&
        {{- include "podlane.unchangedExcept" (list "metadata" "k in ['managedFields', 'generation']") | nindent 8 }} &&
        {{- include "podlane.unchangedExcept" (list "spec" "k == 'tolerations'") | nindent 8 }} &&
        object.spec.?tolerations.orValue([]).all(t, t in oldObject.spec.?tolerations.orValue([]) ||
          (t.?key.orValue('') == {{ include "podlane.taintKey" . | quote }} && t.?effect.orValue('') == 'NoSchedule'))
      message: podlane's watchdog may only let an unscheduled critical pod tolerate a full node
      reason: Forbidden
{{- end }}
{{- end }}
