# What EKS installs for security groups for pods.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: cninodes.vpcresources.k8s.aws}
spec:
  group: vpcresources.k8s.aws
  scope: Cluster
  names: {kind: CNINode, plural: cninodes}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: securitygrouppolicies.vpcresources.k8s.aws}
spec:
  group: vpcresources.k8s.aws
  scope: Namespaced
  names: {kind: SecurityGroupPolicy, plural: securitygrouppolicies, shortNames: [sgp]}
  versions:
    - name: v1beta1
      served: true
      storage: true
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata: {name: vpc-resource-mutating-webhook}
webhooks:
  - name: mpod.vpc.k8s.aws
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    clientConfig: {url: "https://127.0.0.1:9443/mutate", caBundle: CA_BUNDLE}
    rules: [{apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}]
