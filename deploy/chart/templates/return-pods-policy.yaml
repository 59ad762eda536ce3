{{- if include "podlane.returnsPods" . }}
{{- include "podlane.policyHead" (dict "root" . "name" "podlane-return-pods" "account" "podlane" "operation" "DELETE" "resources" "pods") }}
  validations:
    - expression: oldObject.spec.?nodeName.orValue('') in {{ include "podlane.tokenNode" . }}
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
{{- end }}
