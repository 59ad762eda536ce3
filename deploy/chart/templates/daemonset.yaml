apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: podlane
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "podlane.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: podlane
  minReadySeconds: {{ .Values.minReadySeconds }}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      # Two agents must never run on one node.
      maxSurge: 0
      maxUnavailable: {{ .Values.maxUnavailable }}
  template:
    metadata:
      labels:
        {{- include "podlane.labels" . | nindent 8 }}
        {{- with .Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      annotations:
        # Here rather than in the ConfigMap, so that a change rolls out node by node.
        podlane.io/datapath-settings: |
          {{- include "podlane.rolledSettings" . | nindent 10 }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: podlane
      priorityClassName: {{ .Values.priorityClassName | default "system-node-critical" | quote }}
      hostNetwork: true
      # To find kubelet's flags and files, and to see whether aws-node or kube-proxy runs.
      hostPID: true
      dnsPolicy: Default
      enableServiceLinks: false
      terminationGracePeriodSeconds: 10
      tolerations:
        {{- .Values.tolerations | default (list (dict "operator" "Exists")) | toYaml | nindent 8 }}
      {{- include "podlane.placement" . | nindent 6 }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: agent
          {{- include "podlane.image" . | nindent 10 }}
          args:
            {{- if .Values.cleanup.enabled }}
            - uninstall
            - --stay
            {{- if .Values.cleanup.force }}
            - --force
            {{- end }}
            {{- if .Values.cleanup.keepEnis }}
            - --keep-enis
            {{- end }}
            {{- else }}
            - agent
            - --config=/etc/podlane/settings.yaml
            - --config=/etc/podlane/datapath.yaml
            {{- end }}
          env:
            {{- include "podlane.variables" . | nindent 12 }}
          {{- with .Values.envFrom }}
          envFrom:
            {{- toYaml . | nindent 12 }}
          {{- end }}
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
            {{- toYaml .Values.resources | nindent 12 }}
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
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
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
            path: {{ quote .Values.cniBinDir }}
            type: DirectoryOrCreate
        - name: cni-conf
          hostPath:
            path: {{ quote .Values.cniConfDir }}
            type: DirectoryOrCreate
        - name: bpffs
          hostPath:
            path: /sys/fs/bpf
            type: Directory
        - name: tmp
          emptyDir: {}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
