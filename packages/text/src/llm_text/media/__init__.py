"""From the media in a request to a model's inputs: what is the same for every modality."""
