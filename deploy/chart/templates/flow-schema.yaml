{{- /*
Without these, the agents' requests share the scheduler's priority level, and a thousand agents that
start at once would take its seats.
*/ -}}
{{- if dig "flowSchema" "enabled" true .Values.AsMap }}
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: PriorityLevelConfiguration
metadata:
  name: podlane
  labels:
    {{- include "podlane.labels" . | nindent 4 }}
spec:
  type: Limited
  limited:
    nominalConcurrencyShares: {{ dig "flowSchema" "shares" 30 .Values.AsMap }}
    lendablePercent: 50
    limitResponse:
      type: Queue
      # All agents are one user, and so one flow, which can use only its hand of the queues.
      queuing: {queues: 8, handSize: 8, queueLengthLimit: 250}
---
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  name: podlane
  labels:
    {{- include "podlane.labels" . | nindent 4 }}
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
          serviceAccount: {name: podlane, namespace: {{ .Release.Namespace | quote }}}
      resourceRules:
        - {verbs: ["*"], apiGroups: ["*"], resources: ["*"], clusterScope: true, namespaces: ["*"]}
{{- end }}
