{{- $checks := list }}
{{- if and .Values.checks.beforeUpgrade (not .Values.cleanup.enabled) }}
{{- $checks = append $checks (dict "hook" "pre-upgrade" "name" "podlane-check-settings" "args" (list "config" "check" "/etc/podlane/settings.yaml" "/etc/podlane/datapath.yaml")) }}
{{- end }}
{{- if .Values.checks.beforeUninstall }}
{{- /* Helm's error has only the Job's name, so that says what to do. */}}
{{- $checks = append $checks (dict "hook" "pre-delete" "name" "podlane-needs-cleanup-first-see-this-jobs-log" "args" (list "check-uninstall") "account" "podlane") }}
{{- end }}
{{- range $checks }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ .name }}
  namespace: {{ $.Release.Namespace }}
  labels:
    {{- include "podlane.labels" $ | nindent 4 }}
  annotations:
    helm.sh/hook: {{ .hook }}
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  ttlSecondsAfterFinished: 3600
  template:
    metadata:
      labels:
        app.kubernetes.io/name: podlane-check
      # A ConfigMap would reach the agents before it has been checked.
      annotations:
        podlane.io/settings: {{ include "podlane.liveSettings" $ | quote }}
        podlane.io/datapath-settings: {{ include "podlane.rolledSettings" $ | quote }}
    spec:
      restartPolicy: Never
      {{- with .account }}
      serviceAccountName: {{ . }}
      {{- else }}
      automountServiceAccountToken: false
      {{- end }}
      priorityClassName: system-cluster-critical
      # It must start where no agent works.
      hostNetwork: true
      dnsPolicy: Default
      enableServiceLinks: false
      terminationGracePeriodSeconds: 0
      tolerations:
        - {operator: Exists, effect: NoSchedule}
        - {key: node.kubernetes.io/not-ready, operator: Exists}
      {{- include "podlane.placement" $ | nindent 6 }}
      {{- with $.Values.imagePullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: check
          {{- include "podlane.image" $ | nindent 10 }}
          args: {{ toJson .args }}
          env:
            {{- include "podlane.variables" $ | nindent 12 }}
          {{- with $.Values.envFrom }}
          envFrom:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            {{- include "podlane.unprivileged" $ | nindent 12 }}
          volumeMounts:
            - {name: settings, mountPath: /etc/podlane, readOnly: true}
      volumes:
        - name: settings
          downwardAPI:
            items:
              - {path: settings.yaml, fieldRef: {fieldPath: "metadata.annotations['podlane.io/settings']"}}
              - {path: datapath.yaml, fieldRef: {fieldPath: "metadata.annotations['podlane.io/datapath-settings']"}}
{{- end }}
