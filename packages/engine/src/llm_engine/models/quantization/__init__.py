"""Where quantized weights come from: rounding at load, and published checkpoints."""
