# Stand-ins for the definitions that KEDA and the Prometheus Operator install. They are not those projects' own: they
# hold only the fields that the chart uses. So they catch a field that is misspelt, misplaced or of the wrong type in
# the chart, but not a change in either project.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: scaledobjects.keda.sh}
spec:
  group: keda.sh
  scope: Namespaced
  names: {kind: ScaledObject, plural: scaledobjects}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              required: [scaleTargetRef, triggers]
              properties:
                scaleTargetRef: {type: object, required: [name], properties: {name: {type: string}}}
                minReplicaCount: {type: integer}
                maxReplicaCount: {type: integer}
                advanced:
                  type: object
                  properties:
                    horizontalPodAutoscalerConfig:
                      type: object
                      properties:
                        behavior:
                          type: object
                          properties:
                            scaleDown: {type: object, properties: {stabilizationWindowSeconds: {type: integer}}}
                triggers:
                  type: array
                  items:
                    type: object
                    required: [type, metadata]
                    properties:
                      type: {type: string}
                      metricType: {type: string, enum: [AverageValue, Value]}
                      metadata: {type: object, additionalProperties: {type: string}}
                      authenticationRef: {type: object, required: [name], properties: {name: {type: string}}}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: servicemonitors.monitoring.coreos.com}
spec:
  group: monitoring.coreos.com
  scope: Namespaced
  names: {kind: ServiceMonitor, plural: servicemonitors}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              required: [selector, endpoints]
              properties:
                selector:
                  type: object
                  properties:
                    matchLabels: {type: object, additionalProperties: {type: string}}
                endpoints:
                  type: array
                  items: {type: object, properties: {port: {type: string}, path: {type: string}}}
