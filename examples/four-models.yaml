# Chat, embeddings, reranking and speech on one port:
#   gateway serve --config examples/four-models.yaml

# A flag at the top level is the gateway's, or a default for every model.
port: 8000
max-num-seqs: 64

models:
  - model: HuggingFaceTB/SmolLM2-135M-Instruct
    served-model-name: chat
    max-model-len: 4096
    quantization: int8
  - model: sentence-transformers/all-MiniLM-L6-v2
    served-model-name: embed
  - model: cross-encoder/ms-marco-MiniLM-L6-v2
    served-model-name: rerank
  - model: openai/whisper-tiny
    served-model-name: [whisper, whisper-1]
    max-audio-seconds: 3600
