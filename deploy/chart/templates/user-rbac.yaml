# Kubernetes adds this to its roles `edit` and `admin`, so that their holders can use `kubectl podlane` in their namespaces.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: podlane-namespace-reader
  labels:
    {{- include "podlane.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
rules:
  {{- include "podlane.askingRules" . | nindent 2 }}
---
# Bind this to whoever may look at the whole cluster. It gives no way into a pod or a node.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: podlane-cluster-reader
  labels:
    {{- include "podlane.labels" . | nindent 4 }}
rules:
  {{- include "podlane.askingRules" . | nindent 2 }}
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list]
