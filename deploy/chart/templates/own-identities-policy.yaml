{{- if .Values.ownNodePolicy.enabled }}
{{- include "podlane.policyHead" (dict "root" . "name" "podlane-own-identities" "account" "podlane" "operation" "CREATE, UPDATE, DELETE" "group" "podlane.io" "resources" "podidentities") }}
  variables:
    - name: name
      expression: "(object == null ? oldObject : object).metadata.name"
  validations:
    - expression: |-
        {{ include "podlane.tokenNode" . }}.exists(node,
          variables.name.startsWith(node + '.') && variables.name.substring(size(node) + 1).matches('^[0-9]+$'))
      message: a podlane agent may write only the PodIdentities of the node that it runs on
      reason: Forbidden
{{- end }}
