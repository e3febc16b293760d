"""The op contract, and the kernels that fulfil it."""
