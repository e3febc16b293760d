"""The gateway's metrics: their series, their counting and their export."""
