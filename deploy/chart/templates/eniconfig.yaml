{{- /*
The resource that names a subnet and security groups for pods' ENIs. It is not under crds/, because
Helm 4 applies those over aws-node's own definition, and fails on the conflict.
*/ -}}
{{- if not (.Capabilities.APIVersions.Has "crd.k8s.amazonaws.com/v1alpha1") }}
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: eniconfigs.crd.k8s.amazonaws.com
  annotations:
    # Deleting it would delete every ENIConfig.
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
spec:
  group: crd.k8s.amazonaws.com
  scope: Cluster
  names:
    kind: ENIConfig
    plural: eniconfigs
    singular: eniconfig
  versions:
    - name: v1alpha1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          x-kubernetes-preserve-unknown-fields: true
{{- end }}
