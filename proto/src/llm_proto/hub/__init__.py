"""The files of models and adapters, in a folder or on the Hugging Face hub."""
