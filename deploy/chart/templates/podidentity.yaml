# Each agent publishes its pods in these objects, so that the other nodes can judge their connections.
# An object that agents cannot read would stop pods from starting, so the schema admits none.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: podidentities.podlane.io
  labels:
    {{- include "podlane.labels" . | nindent 4 }}
spec:
  group: podlane.io
  scope: Cluster
  names:
    kind: PodIdentity
    plural: podidentities
    singular: podidentity
  versions:
    - name: v1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Namespace, type: string, jsonPath: .spec.namespace}
        - {name: Pod, type: string, jsonPath: .spec.name}
        - {name: Addresses, type: string, jsonPath: .spec.addresses}
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              description: A pod, as network policy sees it. It is absent while no pod uses the object.
              type: object
              x-kubernetes-map-type: atomic
              required: [namespace, name, addresses, since]
              properties:
                namespace: {type: string}
                name: {type: string}
                uid: {type: string}
                addresses: {type: array, items: {type: string}}
                since: {type: integer, format: int64, minimum: 0, maximum: 253402300799, description: "When the pod got its addresses, in Unix seconds."}
                veth: {type: integer, minimum: 0, maximum: 2147483647, description: The index of the pod's link on its node.}
                workload: {type: string}
                workload_kind: {type: string}
                labels: {type: object, additionalProperties: {type: string}}
                ports:
                  type: array
                  items:
                    type: object
                    required: [name, protocol, number]
                    properties:
                      name: {type: string}
                      protocol: {type: integer, minimum: 0, maximum: 255}
                      number: {type: integer, minimum: 0, maximum: 65535}
