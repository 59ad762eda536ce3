{{- if .Values.ownNodePolicy.enabled }}
{{- $startupTaint := (.Values.settings.capacity | default dict).startupTaint | default "podlane.io/not-ready" | trim }}
{{- include "podlane.policyHead" (dict "root" . "name" "podlane-own-node" "account" "podlane" "operation" "UPDATE" "resources" "nodes, nodes/status") }}
  variables:
    - name: oldTaints
      expression: oldObject.?spec.?taints.orValue([])
    - name: newTaints
      expression: object.?spec.?taints.orValue([])
  validations:
    - expression: object.metadata.name in {{ include "podlane.tokenNode" . }}
      message: a podlane agent may change only the Node that it runs on
      reason: Forbidden
    # The API server itself rewrites managedFields at each change.
    - expression: |-
        {{- include "podlane.unchangedExcept" (list "metadata" "k in ['annotations', 'managedFields']") | nindent 8 }} &&
        {{- include "podlane.unchangedExcept" (list "metadata.annotations" "k.startsWith('podlane.io/')") | nindent 8 }}
      message: of a Node's metadata, a podlane agent may change only annotations under podlane.io/
      reason: Forbidden
    - expression: |-
        {{- include "podlane.unchangedExcept" (list "spec" "k == 'taints'") | nindent 8 }}
      message: of a Node's spec, a podlane agent may change only taints
      reason: Forbidden
    - expression: |-
        variables.newTaints.all(t, t in variables.oldTaints ||
          {{ include "podlane.isOwnTaint" . }})
      message: a podlane agent may add only its own taint
      reason: Forbidden
    - expression: |-
        variables.oldTaints.all(t, t in variables.newTaints || t.key == {{ quote $startupTaint }} ||
          t.key == 'startup-taint.cluster-autoscaler.kubernetes.io/podlane' ||
          {{ include "podlane.isOwnTaint" . }})
      message: a podlane agent may remove only podlane's taints
      reason: Forbidden
    - expression: |-
        {{- include "podlane.unchangedExcept" (list "status" "k in ['conditions', 'capacity', 'allocatable']") | nindent 8 }} &&
        {{- include "podlane.unchangedExcept" (list "status.capacity" "k == 'podlane.io/address'") | nindent 8 }} &&
        {{- include "podlane.unchangedExcept" (list "status.allocatable" "k == 'podlane.io/address'") | nindent 8 }} &&
        object.?status.?conditions.orValue([]).filter(c, !c.type.startsWith('Podlane')) ==
          oldObject.?status.?conditions.orValue([]).filter(c, !c.type.startsWith('Podlane'))
      message: of a Node's status, a podlane agent may change only Podlane conditions and podlane.io/address
      reason: Forbidden
{{- end }}
