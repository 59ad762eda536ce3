{{- if .Values.addressInjection.enabled }}
{{- if not (dig "capacity" "advertise" false .Values.settings) }}
{{- fail "addressInjection makes pods request podlane.io/address, which no node has until settings.capacity.advertise is true. Turn that on first." }}
{{- end }}
apiVersion: {{ include "podlane.mutatingPolicyVersion" . }}
kind: MutatingAdmissionPolicy
metadata:
  name: podlane-address
  labels:
    {{- include "podlane.labels" . | nindent 4 }}
spec:
  failurePolicy: Ignore
  reinvocationPolicy: Never
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE]
        resources: [pods]
  matchConditions:
    - name: not-a-system-pod
      expression: request.namespace != 'kube-system'
    - name: needs-an-address
      expression: "!object.spec.?hostNetwork.orValue(false)"
    - name: not-a-static-pod
      expression: "!object.metadata.?annotations[?'kubernetes.io/config.mirror'].hasValue()"
    - name: not-of-a-daemonset
      expression: "!object.metadata.?ownerReferences.orValue([]).exists(owner, owner.kind == 'DaemonSet')"
    - name: requests-no-address-yet
      expression: "!object.spec.containers.exists(c, has(c.resources) && has(c.resources.limits) && 'podlane.io/address' in c.resources.limits)"
  mutations:
    - patchType: ApplyConfiguration
      applyConfiguration:
        expression: >-
          Object{spec: Object.spec{containers: [Object.spec.containers{
            name: object.spec.containers[0].name,
            resources: Object.spec.containers.resources{
              requests: {'podlane.io/address': '1'},
              limits: {'podlane.io/address': '1'}
            }
          }]}}
---
apiVersion: {{ include "podlane.mutatingPolicyVersion" . }}
kind: MutatingAdmissionPolicyBinding
metadata:
  name: podlane-address
  labels:
    {{- include "podlane.labels" . | nindent 4 }}
spec:
  policyName: podlane-address
  matchResources:
    namespaceSelector:
      {{- .Values.addressInjection.namespaceSelector | default (dict "matchLabels" (dict "podlane.io/inject-address" "true")) | toYaml | nindent 6 }}
{{- end }}
