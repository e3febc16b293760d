"""Brings activations to the form in which a matrix's format multiplies them."""

from torch import Tensor

from llm_engine.backends.cpu.arguments import Value
from llm_engine.backends.cpu.launcher import Launcher
from llm_engine.backends.cpu.packing import Panels
from llm_engine.backends.parameters import Matrix

_FEW_ROWS = 4


def operands(
    launcher: Launcher, x: Tensor, matrix: Matrix, rows_of: Tensor | None = None, copies: int = 1
) -> dict[str, Value]:
    """Returns a product's arguments. For experts, `x` has `copies` rows for each of `rows_of`."""
    assert isinstance(matrix, Panels)
    arguments = matrix.arguments() | {"x": x, "encoded": None, "few_rows": 0}
    if matrix.row_bytes:
        parts = 1
        if rows_of is None:
            rows_of, parts = x, matrix.count
            arguments["few_rows"] = _FEW_ROWS if parts == 1 else 0
        arguments["encoded"] = launcher.encoded(rows_of, parts * matrix.row_bytes, copies)
        launcher.launch("encode", rows_of, parts=parts, copies=copies, **arguments)
    return arguments
