apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [settings.yaml, gateway.yaml, prefill.yaml, decode.yaml, kvstore.yaml, valkey.yaml, scaling.yaml]
images:
  - name: throughline
    newName: registry.example.com/throughline
    newTag: "0.1.0"
