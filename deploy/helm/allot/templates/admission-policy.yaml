{{- if .Values.admissionPolicy.enabled }}
{{- $name := include "allot.name" . }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}-gpus
  labels: {{- include "allot.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules: [{apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}]
    namespaceSelector:
      matchExpressions:
        - key: kubernetes.io/metadata.name
          operator: NotIn
          values: {{ append .Values.admissionPolicy.exemptNamespaces .Release.Namespace | toJson }}
  variables:
    - name: containers
      expression: object.spec.containers + object.spec.?initContainers.orValue([])
  validations:
    - expression: >-
        (object.spec.schedulerName == 'allot' && object.spec.?nodeName.orValue('') == '') ||
        !variables.containers.exists(it,
          {{ dig "kubernetes" "gpu_resource" "nvidia.com/gpu" .Values.cluster | squote }} in it.?resources.?limits.orValue({}))
      message: "GPUs are given out by allot; set `schedulerName: allot` and no `nodeName`"
      reason: Forbidden
    - expression: >-
        variables.containers.all(it, it.?env.orValue([]).all(variable,
          variable.name != 'NVIDIA_VISIBLE_DEVICES' || variable.?value.orValue('?') in ['void', 'none']))
      message: NVIDIA_VISIBLE_DEVICES would show this pod GPUs that it was not given; ask for them under `resources.limits`
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}-gpus
  labels: {{- include "allot.labels" . | nindent 4 }}
spec:
  policyName: {{ $name }}-gpus
  validationActions: [Deny]
{{- end }}
