"""Decides which tokens each step computes, and in which blocks. It needs no torch.

A `plan` is one step's `SchedulerOutput`. A stream is a sequence that is decoding, and so is one
token behind. A slot is a running sequence's row in the state of both the host and the device.
"""
