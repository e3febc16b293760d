"""Several processes, called ranks, that run one model as if they were one device."""
