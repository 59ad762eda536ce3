{{- if .Values.ownNodePolicy.enabled }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: podlane-own-node
  labels:
    {{- include "podlane.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [nodes, nodes/status]
  matchConditions:
    - name: podlane-agent
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:podlane'
  validations:
    - expression: >-
        object.metadata.name in request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
      message: a podlane agent may change only the Node that it runs on
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: podlane-own-node
  labels:
    {{- include "podlane.labels" . | nindent 4 }}
spec:
  policyName: podlane-own-node
  validationActions: [Deny]
{{- end }}
