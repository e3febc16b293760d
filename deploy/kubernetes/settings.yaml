apiVersion: v1
kind: ConfigMap
metadata:
  name: throughline
data:
  MODEL: HuggingFaceTB/SmolLM2-1.7B-Instruct
  SLO_TTFT_MS: "2000"
  SLO_TPOT_MS: "50"
