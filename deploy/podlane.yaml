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
    app.kubernetes.io/version: "0.1.0"
---
# Source: podlane/templates/configmap.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: podlane
  namespace: kube-system
  labels:
    app.kubernetes.io/name: podlane
    app.kubernetes.io/version: "0.1.0"
data:
  settings.yaml: |
    {}
---
# Source: podlane/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: podlane
  labels:
    app.kubernetes.io/name: podlane
    app.kubernetes.io/version: "0.1.0"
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
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
# Source: podlane/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: podlane
  labels:
    app.kubernetes.io/name: podlane
    app.kubernetes.io/version: "0.1.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: podlane
subjects:
  - kind: ServiceAccount
    name: podlane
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
    app.kubernetes.io/version: "0.1.0"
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
        app.kubernetes.io/version: "0.1.0"
      annotations:
        # Here rather than in the ConfigMap, so that a change rolls out node by node.
        podlane.io/datapath-settings: |
          {}
    spec:
      serviceAccountName: podlane
      priorityClassName: system-node-critical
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
                    values: [fargate, hybrid, auto]
      containers:
        - name: agent
          image: "localhost/podlane:0.1.0"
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
              memory: 64Mi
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
        - name: state
          hostPath:
            path: /var/run/podlane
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
# Source: podlane/templates/own-node-policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: podlane-own-node
  labels:
    app.kubernetes.io/name: podlane
    app.kubernetes.io/version: "0.1.0"
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [nodes, nodes/status]
  matchConditions:
    - name: podlane-agent
      expression: request.userInfo.username == 'system:serviceaccount:kube-system:podlane'
  validations:
    - expression: >-
        object.metadata.name in request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
      message: a podlane agent may change only the Node that it runs on
      reason: Forbidden
---
# Source: podlane/templates/own-node-policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: podlane-own-node
  labels:
    app.kubernetes.io/name: podlane
    app.kubernetes.io/version: "0.1.0"
spec:
  policyName: podlane-own-node
  validationActions: [Deny]
