# The resource that names a subnet and security groups for pods' ENIs. Helm installs it only where
# the cluster does not have it already, and never removes it.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: eniconfigs.crd.k8s.amazonaws.com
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
