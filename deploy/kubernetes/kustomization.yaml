apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: default
resources: [settings.yaml, gateway.yaml, responses.yaml, prefill.yaml, decode.yaml, kvstore.yaml, valkey.yaml, scaling.yaml]
# Into the first two quoted values of each scaler's query.
replacements:
  - source: {kind: ConfigMap, name: throughline, fieldPath: metadata.namespace}
    targets:
      - select: {kind: ScaledObject}
        fieldPaths: [spec.triggers.0.metadata.query]
        options: {delimiter: '"', index: 1}
  - source: {kind: ConfigMap, name: throughline, fieldPath: data.MODEL}
    targets:
      - select: {kind: ScaledObject}
        fieldPaths: [spec.triggers.0.metadata.query]
        options: {delimiter: '"', index: 3}
images:
  - name: throughline
    newName: registry.example.com/throughline
    newTag: "0.1.0"
