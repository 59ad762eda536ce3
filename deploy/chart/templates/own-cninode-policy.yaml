{{- if and .Values.ownNodePolicy.enabled (include "podlane.asksForTrunks" .) }}
{{- include "podlane.policyHead" (dict "root" . "name" "podlane-own-cninode" "account" "podlane" "operation" "UPDATE" "resources" "cninodes" "group" "vpcresources.k8s.aws" "version" "v1alpha1") }}
  validations:
    - expression: |-
        object.metadata.name in {{ include "podlane.tokenNode" . }} &&
        {{- include "podlane.unchangedExcept" (list "metadata" "k in ['managedFields', 'generation']") | nindent 8 }} &&
        {{- include "podlane.unchangedExcept" (list "spec" "k == 'features'") | nindent 8 }}
      message: a podlane agent may change only the features of its own node's CNINode
      reason: Forbidden
{{- end }}
