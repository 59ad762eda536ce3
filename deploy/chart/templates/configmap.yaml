apiVersion: v1
kind: ConfigMap
metadata:
  name: podlane
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "podlane.labels" . | nindent 4 }}
data:
  settings.yaml: |
    {{- include "podlane.liveSettings" . | nindent 4 }}
