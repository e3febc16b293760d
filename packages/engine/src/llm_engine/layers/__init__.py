"""The parts that models are composed of. They name no device."""
