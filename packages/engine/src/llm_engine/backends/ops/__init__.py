"""The ops. A module declares an op or a few relatives: contract, reference and examples.

Activations are [rows, features]. Ops run in order, but may return before they have run.
"""

from llm_engine.backends.ops.examples import ExampleInputs
from llm_engine.backends.ops.registry import Op, op

__all__ = ["ExampleInputs", "Op", "op"]
