"""`engine-train-heads`: trains Medusa and EAGLE heads on a model's own output."""
