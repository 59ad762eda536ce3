{{/*
A ValidatingAdmissionPolicy's binding, and the start of the policy itself. It takes `root`, the
policy's `name`, the service `account` that it confines, an `operation` and its `resources`,
with their `group` and `version` unless they are core ones.
The caller adds the variables and validations to the spec.
*/}}
{{- define "podlane.policyHead" -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ .name }}
  labels:
    {{- include "podlane.labels" .root | nindent 4 }}
spec:
  policyName: {{ .name }}
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ .name }}
  labels:
    {{- include "podlane.labels" .root | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [{{ .group | default "" | quote }}]
        apiVersions: [{{ .version | default "v1" }}]
        operations: [{{ .operation }}]
        resources: [{{ .resources }}]
  matchConditions:
    - name: service-account
      expression: request.userInfo.username == 'system:serviceaccount:{{ .root.Release.Namespace }}:{{ .account }}'
{{- end }}

{{/*
CEL that is true if a part of the object is unchanged, apart from the keys `k` that meet a condition.
It takes the part's path and the condition. Walking the keys, instead of naming the fields, also
covers the fields that later versions of Kubernetes add.
*/}}
{{- define "podlane.unchangedExcept" -}}
{{- $part := printf "?%s.orValue({})" (first . | replace "." ".?") -}}
[[dyn(oldObject).{{ $part }}, dyn(object).{{ $part }}]].all(pair,
  pair[0].all(k, k in pair[1] || {{ last . }}) &&
  pair[1].all(k, {{ last . }} || (k in pair[0] && pair[0][k] == pair[1][k])))
{{- end }}

{{/* CEL that is true if the taint `t` is one of podlane's, which are known by their value. */}}
{{- define "podlane.isOwnTaint" -}}
(t.effect == 'NoSchedule' && t.?value.orValue('') == 'podlane-has-no-address')
{{- end }}

{{/* CEL for the name of the node that the requesting pod runs on, as a list of at most one. */}}
{{- define "podlane.tokenNode" -}}
request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
{{- end }}

{{/* Not empty if agents may delete pods. They never get that right without the policy that confines it. */}}
{{- define "podlane.returnsPods" -}}
{{- $setting := dig "returnPods" true (.Values.settings.capacity | default dict) }}
{{- if and .Values.ownNodePolicy.enabled (ne (toString $setting) "false") }}true{{ end }}
{{- end }}

{{/* Not empty if agents keep pods' addresses in an annotation. */}}
{{- define "podlane.annotatesPods" -}}
{{- $setting := dig "annotatePodIp" (get .Values.env "ANNOTATE_POD_IP") (.Values.settings.cni | default dict) }}
{{- if has (toString $setting | trim | lower) (list "true" "t" "1") }}true{{ end }}
{{- end }}

{{/* Not empty if agents ask for trunk ENIs. */}}
{{- define "podlane.asksForTrunks" -}}
{{- $setting := dig "enabled" (get .Values.env "ENABLE_POD_ENI") (.Values.settings.podSecurityGroups | default dict) }}
{{- if has (toString $setting | trim | lower) (list "true" "t" "1") }}true{{ end }}
{{- end }}
