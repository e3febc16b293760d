"""Models in llama.cpp's GGUF files, described in the files that transformers would have saved."""
