# Rendered from the chart by cargo xtask. Do not edit.
---
# Source: podlane/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: podlane
  namespace: kube-system
  labels:
    app.kubernetes.io/name: podlane
    app.kubernetes.io/version: "0.2.0"
---
# Source: podlane/templates/watchdog-rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: podlane-watchdog
  namespace: kube-system
  labels:
    app.kubernetes.io/name: podlane
    app.kubernetes.io/version: "0.2.0"
---
# Source: podlane/templates/configmap.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: podlane
  namespace: kube-system
  labels:
    app.kubernetes.io/name: podlane
    app.kubernetes.io/version: "0.2.0"
data:
  settings.yaml: |
    {}
---
# Source: podlane/templates/fleet.yaml
# The watchdog notes here how many nodes wait for addresses, and those nodes pace their calls to EC2 by it.
apiVersion: v1
kind: ConfigMap
metadata:
  name: podlane-fleet
  namespace: kube-system
  labels:
    app.kubernetes.io/name: podlane
    app.kubernetes.io/version: "0.2.0"
---
# Source: podlane/templates/podidentity.yaml
# Each agent publishes its pods in these objects, so that the other nodes can judge their connections.
# An object that agents cannot read would stop pods from starting, so the schema admits none.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: podidentities.podlane.io
  labels:
    app.kubernetes.io/name: podlane
    app.kubernetes.io/version: "0.2.0"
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
---
# Source: podlane/templates/queries.yaml
# `kubectl podlane` asks by a Query, and each agent replies in an Answer. Both last only as long as the command.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: queries.podlane.io
  labels:
    app.kubernetes.io/name: podlane
    app.kubernetes.io/version: "0.2.0"
spec:
  group: podlane.io
  scope: Namespaced
  names:
    kind: Query
    plural: queries
    singular: query
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          required: [spec]
          properties:
            spec:
              description: A question for the agents. They answer it for this namespace alone, unless it is their own.
              type: object
              required: [question]
              x-kubernetes-validations:
                - {rule: self.question == oldSelf.question, message: a question cannot be changed}
              properties:
                question: {type: string, maxLength: 524288}
                nodes: {type: array, maxItems: 10000, items: {type: string, maxLength: 253}}
                otherNodes: {type: boolean}
---
# Source: podlane/templates/queries.yaml
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: answers.podlane.io
  labels:
    app.kubernetes.io/name: podlane
    app.kubernetes.io/version: "0.2.0"
spec:
  group: podlane.io
  scope: Namespaced
  names:
    kind: Answer
    plural: answers
    singular: answer
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          required: [spec]
          properties:
            spec:
              description: The latest part of one node's answer to a Query.
              type: object
              required: [node]
              properties:
                node: {type: string}
                number: {type: integer, minimum: 0, maximum: 4294967295}
                output: {type: string}
                isLast: {type: boolean}
                error: {type: string}
---
# Source: podlane/templates/metrics-reader.yaml
# The agents show the names of pods, workloads and policies only to a client whose token has this right.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: podlane-metrics-reader
  labels:
    app.kubernetes.io/name: podlane
    app.kubernetes.io/version: "0.2.0"
rules:
  - nonResourceURLs: [/metrics]
    verbs: [get]
---
# Source: podlane/templates/policy-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: podlane-policy
  labels:
    app.kubernetes.io/name: podlane
    app.kubernetes.io/version: "0.2.0"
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
# Source: podlane/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: podlane
  labels:
    app.kubernetes.io/name: podlane
    app.kubernetes.io/version: "0.2.0"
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
  # To hand a pod that cannot get an address back to its controller. The policy podlane-return-pods
  # confines this right.
  - apiGroups: [""]
    resources: [pods]
    verbs: [delete]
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
# Source: podlane/templates/user-rbac.yaml
# Kubernetes adds this to its roles `edit` and `admin`, so that their holders can use `kubectl podlane` in their namespaces.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: podlane-namespace-reader
  labels:
    app.kubernetes.io/name: podlane
    app.kubernetes.io/version: "0.2.0"
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
rules:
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
---
# Source: podlane/templates/user-rbac.yaml
# Bind this to whoever may look at the whole cluster. It gives no way into a pod or a node.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: podlane-cluster-reader
  labels:
    app.kubernetes.io/name: podlane
    app.kubernetes.io/version: "0.2.0"
rules:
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
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list]
---
# Source: podlane/templates/watchdog-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: podlane-watchdog
  labels:
    app.kubernetes.io/name: podlane
    app.kubernetes.io/version: "0.2.0"
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch, patch]
  - apiGroups: [""]
    resources: [pods]
    # It never gets the right to change pods without the policy that confines it.
    verbs: [list, watch, patch]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create]
---
# Source: podlane/templates/policy-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: podlane-policy
  labels:
    app.kubernetes.io/name: podlane
    app.kubernetes.io/version: "0.2.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: podlane-policy
subjects:
  - kind: ServiceAccount
    name: podlane
    namespace: kube-system
---
# Source: podlane/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: podlane
  labels:
    app.kubernetes.io/name: podlane
    app.kubernetes.io/version: "0.2.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: podlane
subjects:
  - kind: ServiceAccount
    name: podlane
    namespace: kube-system
---
# Source: podlane/templates/watchdog-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: podlane-watchdog
  labels:
    app.kubernetes.io/name: podlane
    app.kubernetes.io/version: "0.2.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: podlane-watchdog
subjects:
  - kind: ServiceAccount
    name: podlane-watchdog
    namespace: kube-system
---
# Source: podlane/templates/fleet.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: podlane-fleet-get
  namespace: kube-system
  labels:
    app.kubernetes.io/name: podlane
    app.kubernetes.io/version: "0.2.0"
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [podlane-fleet]
    verbs: [get]
---
# Source: podlane/templates/fleet.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: podlane-fleet-patch
  namespace: kube-system
  labels:
    app.kubernetes.io/name: podlane
    app.kubernetes.io/version: "0.2.0"
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [podlane-fleet]
    verbs: [patch]
---
# Source: podlane/templates/fleet.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: podlane-fleet-get
  namespace: kube-system
  labels:
    app.kubernetes.io/name: podlane
    app.kubernetes.io/version: "0.2.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: podlane-fleet-get
subjects:
  - kind: ServiceAccount
    name: podlane
    namespace: kube-system
---
# Source: podlane/templates/fleet.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: podlane-fleet-patch
  namespace: kube-system
  labels:
    app.kubernetes.io/name: podlane
    app.kubernetes.io/version: "0.2.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: podlane-fleet-patch
subjects:
  - kind: ServiceAccount
    name: podlane-watchdog
    namespace: kube-system
---
# Source: podlane/templates/daemonset.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: podlane
  namespace: kube-system
  labels:
    app.kubernetes.io/name: podlane
    app.kubernetes.io/version: "0.2.0"
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: podlane
  minReadySeconds: 5
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      # Two agents must never run on one node.
      maxSurge: 0
      maxUnavailable: 1
  template:
    metadata:
      labels:
        app.kubernetes.io/name: podlane
        app.kubernetes.io/version: "0.2.0"
      annotations:
        # Here rather than in the ConfigMap, so that a change rolls out node by node.
        podlane.io/datapath-settings: |
          {}
    spec:
      serviceAccountName: podlane
      priorityClassName: "system-node-critical"
      hostNetwork: true
      # To find kubelet's flags and files, and to see whether aws-node or kube-proxy runs.
      hostPID: true
      dnsPolicy: Default
      enableServiceLinks: false
      terminationGracePeriodSeconds: 10
      tolerations:
        - operator: Exists
      nodeSelector:
        kubernetes.io/os: linux
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: eks.amazonaws.com/compute-type
                operator: NotIn
                values:
                - fargate
                - hybrid
                - auto
              - key: podlane.io/going-back
                operator: DoesNotExist
      containers:
        - name: agent
          image: "localhost/podlane:0.2.0"
          imagePullPolicy: IfNotPresent
          args:
            - agent
            - --config=/etc/podlane/settings.yaml
            - --config=/etc/podlane/datapath.yaml
          env:
            - name: MY_NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          ports:
            - name: http
              containerPort: 9712
          livenessProbe:
            httpGet:
              path: /healthz
              port: http
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet:
              path: /readyz
              port: http
            periodSeconds: 2
            timeoutSeconds: 5
          resources:
            requests:
              cpu: 25m
              memory: 160Mi
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          volumeMounts:
            - name: settings
              mountPath: /etc/podlane
              readOnly: true
            - name: state
              mountPath: /var/run/podlane
            - name: lasting-state
              mountPath: /var/lib/podlane
            - name: cni-bin
              mountPath: /opt/cni/bin
            - name: cni-conf
              mountPath: /etc/cni/net.d
            # If the agent has to mount bpffs, the mount reaches the node and outlives the container.
            - name: bpffs
              mountPath: /sys/fs/bpf
              mountPropagation: Bidirectional
            - name: tmp
              mountPath: /tmp
      volumes:
        - name: settings
          projected:
            sources:
              - configMap:
                  name: podlane
              - downwardAPI:
                  items:
                    - path: datapath.yaml
                      fieldRef:
                        fieldPath: metadata.annotations['podlane.io/datapath-settings']
                    - path: memory-limit
                      resourceFieldRef:
                        containerName: agent
                        resource: limits.memory
                        divisor: "1"
        - name: state
          hostPath:
            path: /var/run/podlane
            type: DirectoryOrCreate
        - name: lasting-state
          hostPath:
            path: /var/lib/podlane
            type: DirectoryOrCreate
        - name: cni-bin
          hostPath:
            path: "/opt/cni/bin"
            type: DirectoryOrCreate
        - name: cni-conf
          hostPath:
            path: "/etc/cni/net.d"
            type: DirectoryOrCreate
        - name: bpffs
          hostPath:
            path: /sys/fs/bpf
            type: Directory
        - name: tmp
          emptyDir: {}
---
# Source: podlane/templates/watchdog.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: podlane-watchdog
  namespace: kube-system
  labels:
    app.kubernetes.io/name: podlane
    app.kubernetes.io/version: "0.2.0"
spec:
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: podlane-watchdog
  # It has the agents' image. If a new one is bad, the old watchdog must stay and see that.
  minReadySeconds: 10
  strategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/name: podlane-watchdog
    spec:
      serviceAccountName: podlane-watchdog
      priorityClassName: system-cluster-critical
      # It must start where no agent works. It opens no port.
      hostNetwork: true
      dnsPolicy: Default
      enableServiceLinks: false
      # Not every taint, or it would come back to a node that is being drained.
      tolerations:
        - {key: "CriticalAddonsOnly", operator: Exists, effect: NoSchedule}
        - {key: "node-role.kubernetes.io/control-plane", operator: Exists, effect: NoSchedule}
        - {key: "node.kubernetes.io/not-ready", operator: Exists, effect: NoSchedule}
        - {key: "status-taint.cluster-autoscaler.kubernetes.io/podlane-agent-not-ready", operator: Exists, effect: NoSchedule}
        - {key: "status-taint.cluster-autoscaler.kubernetes.io/podlane-addresses", operator: Exists, effect: NoSchedule}
      nodeSelector:
        kubernetes.io/os: linux
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: eks.amazonaws.com/compute-type
                operator: NotIn
                values:
                - fargate
                - hybrid
                - auto
              - key: podlane.io/going-back
                operator: DoesNotExist
      containers:
        - name: watchdog
          image: "localhost/podlane:0.2.0"
          imagePullPolicy: IfNotPresent
          args: [watchdog, "--taint-key=status-taint.cluster-autoscaler.kubernetes.io/podlane-addresses"]
          resources:
            requests:
              cpu: 5m
              memory: 32Mi
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
---
# Source: podlane/templates/flow-schema.yaml
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  name: podlane
  labels:
    app.kubernetes.io/name: podlane
    app.kubernetes.io/version: "0.2.0"
spec:
  # Before kube-system-service-accounts, which has 900.
  matchingPrecedence: 850
  priorityLevelConfiguration:
    name: podlane
  distinguisherMethod:
    type: ByUser
  rules:
    - subjects:
        - kind: ServiceAccount
          serviceAccount: {name: podlane, namespace: "kube-system"}
      resourceRules:
        - {verbs: ["*"], apiGroups: ["*"], resources: ["*"], clusterScope: true, namespaces: ["*"]}
---
# Source: podlane/templates/flow-schema.yaml
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: PriorityLevelConfiguration
metadata:
  name: podlane
  labels:
    app.kubernetes.io/name: podlane
    app.kubernetes.io/version: "0.2.0"
spec:
  type: Limited
  limited:
    nominalConcurrencyShares: 30
    lendablePercent: 50
    limitResponse:
      type: Queue
      # All agents are one user, and so one flow, which can use only its hand of the queues.
      queuing: {queues: 8, handSize: 8, queueLengthLimit: 250}
---
# Source: podlane/templates/own-identities-policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: podlane-own-identities
  labels:
    app.kubernetes.io/name: podlane
    app.kubernetes.io/version: "0.2.0"
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: ["podlane.io"]
        apiVersions: [v1]
        operations: [CREATE, UPDATE, DELETE]
        resources: [podidentities]
  matchConditions:
    - name: service-account
      expression: request.userInfo.username == 'system:serviceaccount:kube-system:podlane'
  variables:
    - name: name
      expression: "(object == null ? oldObject : object).metadata.name"
  validations:
    - expression: |-
        request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]).exists(node,
          variables.name.startsWith(node + '.') && variables.name.substring(size(node) + 1).matches('^[0-9]+$'))
      message: a podlane agent may write only the PodIdentities of the node that it runs on
      reason: Forbidden
---
# Source: podlane/templates/own-node-policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: podlane-own-node
  labels:
    app.kubernetes.io/name: podlane
    app.kubernetes.io/version: "0.2.0"
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [nodes, nodes/status]
  matchConditions:
    - name: service-account
      expression: request.userInfo.username == 'system:serviceaccount:kube-system:podlane'
  variables:
    - name: oldTaints
      expression: oldObject.?spec.?taints.orValue([])
    - name: newTaints
      expression: object.?spec.?taints.orValue([])
  validations:
    - expression: object.metadata.name in request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
      message: a podlane agent may change only the Node that it runs on
      reason: Forbidden
    # The API server itself rewrites managedFields at each change.
    - expression: |-
        [[dyn(oldObject).?metadata.orValue({}), dyn(object).?metadata.orValue({})]].all(pair,
          pair[0].all(k, k in pair[1] || k in ['annotations', 'managedFields']) &&
          pair[1].all(k, k in ['annotations', 'managedFields'] || (k in pair[0] && pair[0][k] == pair[1][k]))) &&
        [[dyn(oldObject).?metadata.?annotations.orValue({}), dyn(object).?metadata.?annotations.orValue({})]].all(pair,
          pair[0].all(k, k in pair[1] || k.startsWith('podlane.io/')) &&
          pair[1].all(k, k.startsWith('podlane.io/') || (k in pair[0] && pair[0][k] == pair[1][k])))
      message: of a Node's metadata, a podlane agent may change only annotations under podlane.io/
      reason: Forbidden
    - expression: |-
        [[dyn(oldObject).?spec.orValue({}), dyn(object).?spec.orValue({})]].all(pair,
          pair[0].all(k, k in pair[1] || k == 'taints') &&
          pair[1].all(k, k == 'taints' || (k in pair[0] && pair[0][k] == pair[1][k])))
      message: of a Node's spec, a podlane agent may change only taints
      reason: Forbidden
    - expression: |-
        variables.newTaints.all(t, t in variables.oldTaints ||
          (t.effect == 'NoSchedule' && t.?value.orValue('') == 'podlane-has-no-address'))
      message: a podlane agent may add only its own taint
      reason: Forbidden
    - expression: |-
        variables.oldTaints.all(t, t in variables.newTaints || t.key == "podlane.io/not-ready" ||
          t.key == 'startup-taint.cluster-autoscaler.kubernetes.io/podlane' ||
          (t.effect == 'NoSchedule' && t.?value.orValue('') == 'podlane-has-no-address'))
      message: a podlane agent may remove only podlane's taints
      reason: Forbidden
    - expression: |-
        [[dyn(oldObject).?status.orValue({}), dyn(object).?status.orValue({})]].all(pair,
          pair[0].all(k, k in pair[1] || k in ['conditions', 'capacity', 'allocatable']) &&
          pair[1].all(k, k in ['conditions', 'capacity', 'allocatable'] || (k in pair[0] && pair[0][k] == pair[1][k]))) &&
        [[dyn(oldObject).?status.?capacity.orValue({}), dyn(object).?status.?capacity.orValue({})]].all(pair,
          pair[0].all(k, k in pair[1] || k == 'podlane.io/address') &&
          pair[1].all(k, k == 'podlane.io/address' || (k in pair[0] && pair[0][k] == pair[1][k]))) &&
        [[dyn(oldObject).?status.?allocatable.orValue({}), dyn(object).?status.?allocatable.orValue({})]].all(pair,
          pair[0].all(k, k in pair[1] || k == 'podlane.io/address') &&
          pair[1].all(k, k == 'podlane.io/address' || (k in pair[0] && pair[0][k] == pair[1][k]))) &&
        object.?status.?conditions.orValue([]).filter(c, !c.type.startsWith('Podlane')) ==
          oldObject.?status.?conditions.orValue([]).filter(c, !c.type.startsWith('Podlane'))
      message: of a Node's status, a podlane agent may change only Podlane conditions and podlane.io/address
      reason: Forbidden
---
# Source: podlane/templates/queries.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: podlane-own-answers
  labels:
    app.kubernetes.io/name: podlane
    app.kubernetes.io/version: "0.2.0"
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: ["podlane.io"]
        apiVersions: [v1]
        operations: [CREATE, UPDATE]
        resources: [answers]
  matchConditions:
    - name: service-account
      expression: request.userInfo.username == 'system:serviceaccount:kube-system:podlane'
  validations:
    - expression: |-
        object.spec.node in request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]) &&
        (oldObject == null || oldObject.spec.node == object.spec.node)
      message: a podlane agent may answer only for the node that it runs on
      reason: Forbidden
---
# Source: podlane/templates/return-pods-policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: podlane-return-pods
  labels:
    app.kubernetes.io/name: podlane
    app.kubernetes.io/version: "0.2.0"
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [DELETE]
        resources: [pods]
  matchConditions:
    - name: service-account
      expression: request.userInfo.username == 'system:serviceaccount:kube-system:podlane'
  validations:
    - expression: oldObject.spec.?nodeName.orValue('') in request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
      message: a podlane agent may delete only pods of the node that it runs on
      reason: Forbidden
    # A pod is still Pending while its init containers run.
    - expression: |-
        oldObject.?status.?phase.orValue('') == 'Pending' &&
        [
          dyn(oldObject).status.?initContainerStatuses.orValue([]),
          dyn(oldObject).status.?containerStatuses.orValue([]),
          dyn(oldObject).status.?ephemeralContainerStatuses.orValue([])
        ].all(statuses, statuses.all(s,
          s.restartCount == 0 && !s.?state.?running.hasValue() &&
          !s.?state.?terminated.hasValue() && !s.?lastState.?terminated.hasValue()))
      message: a podlane agent may delete only Pending pods that have never started a container
      reason: Forbidden
    # A static pod's mirror has an annotation, and its Node as its controller.
    - expression: |-
        !oldObject.metadata.?annotations[?'kubernetes.io/config.mirror'].hasValue() &&
        oldObject.metadata.?ownerReferences.orValue([]).exists(owner,
          owner.?controller.orValue(false) && owner.kind in ['ReplicaSet', 'ReplicationController', 'StatefulSet'])
      message: a podlane agent may delete only pods that a controller can replace on another node
      reason: Forbidden
---
# Source: podlane/templates/watchdog-rbac.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: podlane-watchdog
  labels:
    app.kubernetes.io/name: podlane
    app.kubernetes.io/version: "0.2.0"
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [nodes]
  matchConditions:
    - name: service-account
      expression: request.userInfo.username == 'system:serviceaccount:kube-system:podlane-watchdog'
  variables:
    - name: oldTaints
      expression: oldObject.?spec.?taints.orValue([])
    - name: newTaints
      expression: object.?spec.?taints.orValue([])
  validations:
    # The status needs no check, since it can be changed only through nodes/status.
    - expression: |-
        [[dyn(oldObject).?metadata.orValue({}), dyn(object).?metadata.orValue({})]].all(pair,
          pair[0].all(k, k in pair[1] || k == 'managedFields') &&
          pair[1].all(k, k == 'managedFields' || (k in pair[0] && pair[0][k] == pair[1][k]))) &&
        [[dyn(oldObject).?spec.orValue({}), dyn(object).?spec.orValue({})]].all(pair,
          pair[0].all(k, k in pair[1] || k == 'taints') &&
          pair[1].all(k, k == 'taints' || (k in pair[0] && pair[0][k] == pair[1][k]))) &&
        variables.oldTaints.all(t, t in variables.newTaints) &&
        variables.newTaints.all(t, t in variables.oldTaints || ((t.effect == 'NoSchedule' && t.?value.orValue('') == 'podlane-has-no-address') &&
          t.key == 'status-taint.cluster-autoscaler.kubernetes.io/podlane-agent-not-ready'))
      message: podlane's watchdog may only add its own taint
      reason: Forbidden
---
# Source: podlane/templates/watchdog-rbac.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: podlane-watchdog-pods
  labels:
    app.kubernetes.io/name: podlane
    app.kubernetes.io/version: "0.2.0"
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [pods]
  matchConditions:
    - name: service-account
      expression: request.userInfo.username == 'system:serviceaccount:kube-system:podlane-watchdog'
  validations:
    # The API server itself raises the generation, and lets nobody remove a toleration.
    - expression: |-
        oldObject.spec.?priority.orValue(0) >= 2000000000 && oldObject.spec.?nodeName.orValue('') == '' &&
        [[dyn(oldObject).?metadata.orValue({}), dyn(object).?metadata.orValue({})]].all(pair,
          pair[0].all(k, k in pair[1] || k in ['managedFields', 'generation']) &&
          pair[1].all(k, k in ['managedFields', 'generation'] || (k in pair[0] && pair[0][k] == pair[1][k]))) &&
        [[dyn(oldObject).?spec.orValue({}), dyn(object).?spec.orValue({})]].all(pair,
          pair[0].all(k, k in pair[1] || k == 'tolerations') &&
          pair[1].all(k, k == 'tolerations' || (k in pair[0] && pair[0][k] == pair[1][k]))) &&
        object.spec.?tolerations.orValue([]).all(t, t in oldObject.spec.?tolerations.orValue([]) ||
          (t.?key.orValue('') == "status-taint.cluster-autoscaler.kubernetes.io/podlane-addresses" && t.?effect.orValue('') == 'NoSchedule'))
      message: podlane's watchdog may only let an unscheduled critical pod tolerate a full node
      reason: Forbidden
---
# Source: podlane/templates/own-identities-policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: podlane-own-identities
  labels:
    app.kubernetes.io/name: podlane
    app.kubernetes.io/version: "0.2.0"
spec:
  policyName: podlane-own-identities
  validationActions: [Deny]
---
# Source: podlane/templates/own-node-policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: podlane-own-node
  labels:
    app.kubernetes.io/name: podlane
    app.kubernetes.io/version: "0.2.0"
spec:
  policyName: podlane-own-node
  validationActions: [Deny]
---
# Source: podlane/templates/queries.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: podlane-own-answers
  labels:
    app.kubernetes.io/name: podlane
    app.kubernetes.io/version: "0.2.0"
spec:
  policyName: podlane-own-answers
  validationActions: [Deny]
---
# Source: podlane/templates/return-pods-policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: podlane-return-pods
  labels:
    app.kubernetes.io/name: podlane
    app.kubernetes.io/version: "0.2.0"
spec:
  policyName: podlane-return-pods
  validationActions: [Deny]
---
# Source: podlane/templates/watchdog-rbac.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: podlane-watchdog
  labels:
    app.kubernetes.io/name: podlane
    app.kubernetes.io/version: "0.2.0"
spec:
  policyName: podlane-watchdog
  validationActions: [Deny]
---
# Source: podlane/templates/watchdog-rbac.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: podlane-watchdog-pods
  labels:
    app.kubernetes.io/name: podlane
    app.kubernetes.io/version: "0.2.0"
spec:
  policyName: podlane-watchdog-pods
  validationActions: [Deny]
