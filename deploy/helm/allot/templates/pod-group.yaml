{{- if .Values.podGroupCrd }}
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: podgroups.scheduling.x-k8s.io
  labels: {{- include "allot.labels" . | nindent 4 }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  group: scheduling.x-k8s.io
  scope: Namespaced
  names: {kind: PodGroup, plural: podgroups, singular: podgroup}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              x-kubernetes-preserve-unknown-fields: true
              properties:
                minMember: {type: integer, format: int32, minimum: 0}
            status: {type: object, x-kubernetes-preserve-unknown-fields: true}
{{- end }}
