{{- if and .Values.ownNodePolicy.enabled (include "podlane.annotatesPods" .) }}
{{- include "podlane.policyHead" (dict "root" . "name" "podlane-annotate-pods" "account" "podlane" "operation" "UPDATE" "resources" "pods") }}
  validations:
    - expression: |-
        oldObject.spec.?nodeName.orValue('') in {{ include "podlane.tokenNode" . }} &&
        {{- include "podlane.unchangedExcept" (list "metadata" "k in ['annotations', 'managedFields']") | nindent 8 }} &&
        {{- include "podlane.unchangedExcept" (list "metadata.annotations" "k == 'vpc.amazonaws.com/pod-ips'") | nindent 8 }} &&
        {{- include "podlane.unchangedExcept" (list "spec" "false") | nindent 8 }}
      message: a podlane agent may change only the address annotation of its own node's pods
      reason: Forbidden
{{- end }}
