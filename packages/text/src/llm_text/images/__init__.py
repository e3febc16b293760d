"""The image modality: from a request's pictures to the pixels and tokens that a model takes."""
