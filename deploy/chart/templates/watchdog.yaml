{{- if and .Values.watchdog.enabled (not .Values.cleanup.enabled) }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: podlane-watchdog
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "podlane.labels" . | nindent 4 }}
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
        {{- range list "CriticalAddonsOnly" "node-role.kubernetes.io/control-plane" "node.kubernetes.io/not-ready" "status-taint.cluster-autoscaler.kubernetes.io/podlane-agent-not-ready" (include "podlane.taintKey" .) }}
        - {key: {{ quote . }}, operator: Exists, effect: NoSchedule}
        {{- end }}
      {{- include "podlane.placement" . | nindent 6 }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: watchdog
          {{- include "podlane.image" . | nindent 10 }}
          args: [watchdog, {{ printf "--taint-key=%s" (include "podlane.taintKey" .) | quote }}]
          {{- with .Values.clusterEndpoint }}
          env:
            - name: CLUSTER_ENDPOINT
              value: {{ quote . }}
          {{- end }}
          resources:
            requests:
              cpu: 5m
              memory: 32Mi
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            {{- include "podlane.unprivileged" . | nindent 12 }}
{{- end }}
