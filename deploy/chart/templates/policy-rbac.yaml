apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: podlane-policy
  labels:
    {{- include "podlane.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [list, watch]
  - apiGroups: [policy.networking.k8s.io, networking.k8s.aws]
    resources: [clusternetworkpolicies]
    verbs: [list, watch]
  - apiGroups: [networking.k8s.aws]
    resources: [applicationnetworkpolicies]
    verbs: [list, watch]
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames:
      - clusternetworkpolicies.policy.networking.k8s.io
      - clusternetworkpolicies.networking.k8s.aws
      - applicationnetworkpolicies.networking.k8s.aws
    verbs: [list, watch]
  # The policy podlane-own-identities confines the writes.
  - apiGroups: [podlane.io]
    resources: [podidentities]
    verbs: [list, watch, create, patch, deletecollection]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: podlane-policy
  labels:
    {{- include "podlane.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: podlane-policy
subjects:
  - kind: ServiceAccount
    name: podlane
    namespace: {{ .Release.Namespace }}
