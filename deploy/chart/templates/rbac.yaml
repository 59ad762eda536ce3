apiVersion: v1
kind: ServiceAccount
metadata:
  name: podlane
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "podlane.labels" . | nindent 4 }}
  {{- with .Values.serviceAccount.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: podlane
  labels:
    {{- include "podlane.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [nodes, pods, services]
    verbs: [get, list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [get, list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies, servicecidrs]
    verbs: [get, list, watch]
  - apiGroups: [crd.k8s.amazonaws.com]
    resources: [eniconfigs]
    verbs: [get, list, watch]
  # Taints, conditions and the address resource.
  - apiGroups: [""]
    resources: [nodes, nodes/status]
    verbs: [patch]
  {{- if include "podlane.returnsPods" . }}
  # To hand a pod that cannot get an address back to its controller. The policy podlane-return-pods
  # confines this right.
  - apiGroups: [""]
    resources: [pods]
    verbs: [delete]
  {{- end }}
  {{- if include "podlane.annotatesPods" . }}
  # For one annotation. The policy podlane-annotate-pods confines this right.
  - apiGroups: [""]
    resources: [pods]
    verbs: [patch]
  {{- end }}
  {{- if include "podlane.asksForTrunks" . }}
  # To ask for a trunk ENI. The policy podlane-own-cninode confines this right.
  - apiGroups: [vpcresources.k8s.aws]
    resources: [cninodes]
    verbs: [get, patch]
  {{- end }}
  # To answer `kubectl podlane`. The policy podlane-own-answers confines the writes.
  - apiGroups: [podlane.io]
    resources: [queries]
    verbs: [list, watch, delete]
  - apiGroups: [podlane.io]
    resources: [answers]
    verbs: [create, patch]
  # To find out whether a client of the metrics may see names.
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: podlane
  labels:
    {{- include "podlane.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: podlane
subjects:
  - kind: ServiceAccount
    name: podlane
    namespace: {{ .Release.Namespace }}
