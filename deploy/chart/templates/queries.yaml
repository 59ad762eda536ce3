# `kubectl podlane` asks by a Query, and each agent replies in an Answer. Both last only as long as the command.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: queries.podlane.io
  labels:
    {{- include "podlane.labels" . | nindent 4 }}
spec:
  group: podlane.io
  scope: Namespaced
  names:
    kind: Query
    plural: queries
    singular: query
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          required: [spec]
          properties:
            spec:
              description: A question for the agents. They answer it for this namespace alone, unless it is their own.
              type: object
              required: [question]
              x-kubernetes-validations:
                - {rule: self.question == oldSelf.question, message: a question cannot be changed}
              properties:
                question: {type: string, maxLength: 524288}
                nodes: {type: array, maxItems: 10000, items: {type: string, maxLength: 253}}
                otherNodes: {type: boolean}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: answers.podlane.io
  labels:
    {{- include "podlane.labels" . | nindent 4 }}
spec:
  group: podlane.io
  scope: Namespaced
  names:
    kind: Answer
    plural: answers
    singular: answer
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          required: [spec]
          properties:
            spec:
              description: The latest part of one node's answer to a Query.
              type: object
              required: [node]
              properties:
                node: {type: string}
                number: {type: integer, minimum: 0, maximum: 4294967295}
                output: {type: string}
                isLast: {type: boolean}
                error: {type: string}
{{- if .Values.ownNodePolicy.enabled }}
---
{{ include "podlane.policyHead" (dict "root" . "name" "podlane-own-answers" "account" "podlane" "operation" "CREATE, UPDATE" "group" "podlane.io" "resources" "answers") }}
  validations:
    - expression: |-
        object.spec.node in {{ include "podlane.tokenNode" . }} &&
        (oldObject == null || oldObject.spec.node == object.spec.node)
      message: a podlane agent may answer only for the node that it runs on
      reason: Forbidden
{{- end }}
