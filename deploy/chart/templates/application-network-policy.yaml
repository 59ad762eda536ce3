{{- /*
A definition that is there already is left alone, since it may be EKS's own. That includes this chart's from an
earlier install, which the annotations below keep.
*/ -}}
{{- if and .Values.applicationNetworkPolicy.enabled (not (.Capabilities.APIVersions.Has "networking.k8s.aws/v1alpha1/ApplicationNetworkPolicy")) }}
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: applicationnetworkpolicies.networking.k8s.aws
  annotations:
    # Deleting it would delete every such policy.
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
spec:
  group: networking.k8s.aws
  scope: Namespaced
  names:
    kind: ApplicationNetworkPolicy
    plural: applicationnetworkpolicies
    singular: applicationnetworkpolicy
    shortNames: [anp]
  versions:
    - name: v1alpha1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          description: A NetworkPolicy whose egress rules can also have domain names.
          required: [spec]
          properties:
            spec:
              type: object
              required: [podSelector]
              properties:
                podSelector:
                  {{- include "podlane.selectorSchema" . | nindent 18 }}
                policyTypes:
                  type: array
                  items: {type: string, enum: [Ingress, Egress]}
                {{- range $direction, $peers := dict "ingress" "from" "egress" "to" }}
                {{ $direction }}:
                  type: array
                  items:
                    type: object
                    properties:
                      ports:
                        type: array
                        items:
                          type: object
                          properties:
                            protocol: {type: string, enum: [TCP, UDP, SCTP]}
                            port: {x-kubernetes-int-or-string: true}
                            endPort: {type: integer, minimum: 1, maximum: 65535}
                      {{ $peers }}:
                        type: array
                        items:
                          type: object
                          minProperties: 1
                          properties:
                            podSelector:
                              {{- include "podlane.selectorSchema" $ | nindent 30 }}
                            namespaceSelector:
                              {{- include "podlane.selectorSchema" $ | nindent 30 }}
                            ipBlock:
                              type: object
                              required: [cidr]
                              properties:
                                cidr: {type: string}
                                except: {type: array, items: {type: string}}
                            {{- if eq $direction "egress" }}
                            domainNames:
                              type: array
                              description: Names such as example.com, or *.example.com for every name below it.
                              minItems: 1
                              items:
                                type: string
                                maxLength: 254
                                pattern: '^(\*\.)?[-_a-zA-Z0-9]{1,63}(\.[-_a-zA-Z0-9]{1,63})*\.?$'
                            {{- end }}
                {{- end }}
{{- end }}
