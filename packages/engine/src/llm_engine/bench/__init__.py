"""`engine-bench`: the engine's speed with no server, beside the limits of its device."""
