{{- define "podlane.labels" -}}
app.kubernetes.io/name: podlane
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{/* The settings that decide what happens to packets, which include all that need a restart. A mistake in them must not reach every node at once. */}}
{{- define "podlane.rolledSettings" -}}
{{ pick .Values.settings "snat" "mtu" "datapath" "services" "policy" "cni" "ipFamily" "otherFamilyEgress" "podSecurityGroups" "multiNic" | toYaml }}
{{- end }}

{{/* All the other settings. */}}
{{- define "podlane.liveSettings" -}}
{{- $live := deepCopy .Values.settings }}
{{- range keys (include "podlane.rolledSettings" . | fromYaml) }}{{ $_ := unset $live . }}{{ end }}
{{- if not .Values.ownNodePolicy.enabled }}
{{- $_ := set $live "capacity" (set ($live.capacity | default dict) "returnPods" false) }}
{{- end }}
{{- toYaml $live }}
{{- end }}

{{/* The newest version of MutatingAdmissionPolicy that the cluster serves. */}}
{{- define "podlane.mutatingPolicyVersion" -}}
{{- $served := "" }}
{{- range list "v1alpha1" "v1beta1" "v1" }}
{{- if $.Capabilities.APIVersions.Has (printf "admissionregistration.k8s.io/%s/MutatingAdmissionPolicy" .) }}{{ $served = . }}{{ end }}
{{- end }}
{{- if not $served }}
{{- fail "addressInjection needs MutatingAdmissionPolicy, which this cluster does not serve. Before Kubernetes 1.36, the API server needs --feature-gates=MutatingAdmissionPolicy=true and --runtime-config=admissionregistration.k8s.io/v1beta1=true (v1alpha1 before 1.34)." }}
{{- end }}
{{- printf "admissionregistration.k8s.io/%s" $served }}
{{- end }}

{{- define "podlane.monitoringMetadata" -}}
name: podlane
namespace: {{ .Release.Namespace }}
labels:
  {{- merge (include "podlane.labels" . | fromYaml) .Values.monitoring.labels | toYaml | nindent 2 }}
{{- end }}

{{- define "podlane.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* The part of a pod's spec that puts it on the nodes that podlane is for. */}}
{{- define "podlane.placement" -}}
nodeSelector:
  {{- merge (dict "kubernetes.io/os" "linux") .Values.nodeSelector | toYaml | nindent 2 }}
{{- /* `migrate --back` sets the second label while it cleans a node. */}}
{{- $ours := list
  (dict "key" "eks.amazonaws.com/compute-type" "operator" "NotIn" "values" (list "fargate" "hybrid" "auto"))
  (dict "key" "podlane.io/going-back" "operator" "DoesNotExist") }}
{{- $affinity := deepCopy (.Values.affinity | default dict) }}
{{- $required := "requiredDuringSchedulingIgnoredDuringExecution" }}
{{- $terms := dig "nodeAffinity" $required "nodeSelectorTerms" list $affinity | default (list dict) }}
{{- range $terms }}{{ $_ := set . "matchExpressions" (concat (.matchExpressions | default list) $ours) }}{{ end }}
affinity:
  {{- mergeOverwrite $affinity (dict "nodeAffinity" (dict $required (dict "nodeSelectorTerms" $terms))) | toYaml | nindent 2 }}
{{- end }}

{{- define "podlane.taintKey" -}}
{{ (.Values.settings.capacity | default dict).taintKey | default "status-taint.cluster-autoscaler.kubernetes.io/podlane-addresses" | trim }}
{{- end }}

{{/* The items of the agent's `env`. */}}
{{- define "podlane.variables" -}}
- name: MY_NODE_NAME
  valueFrom:
    fieldRef:
      fieldPath: spec.nodeName
{{- with .Values.clusterEndpoint }}
- name: CLUSTER_ENDPOINT
  value: {{ quote . }}
{{- end }}
{{- range $name, $value := .Values.env }}
- name: {{ quote $name }}
  value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}
{{- end }}
{{- end }}

{{/* The security context of a container that needs nothing of the node. */}}
{{- define "podlane.unprivileged" -}}
runAsNonRoot: true
runAsUser: 65534
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities:
  drop: [ALL]
{{- end }}

{{- /* The schema of a label selector, for a CustomResourceDefinition. */ -}}
{{- define "podlane.selectorSchema" -}}
type: object
properties:
  matchLabels:
    type: object
    additionalProperties: {type: string}
  matchExpressions:
    type: array
    items:
      type: object
      required: [key, operator]
      properties:
        key: {type: string}
        operator: {type: string, enum: [In, NotIn, Exists, DoesNotExist]}
        values: {type: array, items: {type: string}}
{{- end }}

{{/* The rights that `kubectl podlane` needs in a namespace. */}}
{{- define "podlane.askingRules" -}}
- apiGroups: [podlane.io]
  resources: [queries]
  verbs: [create, patch, delete]
- apiGroups: [podlane.io]
  resources: [answers]
  verbs: [list, watch]
- apiGroups: [""]
  resources: [pods, services]
  verbs: [list]
- apiGroups: [discovery.k8s.io]
  resources: [endpointslices]
  verbs: [list]
{{- end }}
