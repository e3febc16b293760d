"""The bounds and multiples of a JSON number, as xgrammar can enforce them."""

import math
from fractions import Fraction

from llm_text.grammar.combine import Schema, Unenforceable

BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
_MOST_MULTIPLES = 1000


def number_rules(schema: Schema, kind: str) -> Schema:
    """Rewrite a number's keywords.

    xgrammar writes six decimals, so bounds are moved inwards to the nearest such number.
    """
    for key in (*BOUNDS, "multipleOf"):
        if isinstance(schema.get(key), float) and not math.isfinite(schema[key]):
            raise Unenforceable(key, "it must be finite")
    step = schema.get("multipleOf")
    if step is not None and (step <= 0 or step != int(step)):
        raise Unenforceable("multipleOf", "it must be a whole number")
    whole = kind == "integer" or step is not None
    scale, most = (1, 2**63 - 1) if whole else (10**6, 10**21)
    exact = {key: Fraction(str(schema[key])) * scale for key in BOUNDS if key in schema}
    lows, highs = [], []
    for key, bound in exact.items():
        if key in BOUNDS[:2]:
            lows.append(math.ceil(bound) if key == "minimum" else math.floor(bound) + 1)
        else:
            highs.append(math.floor(bound) if key == "maximum" else math.ceil(bound) - 1)
    low, high = max([*lows, -most]), min([*highs, most])
    if not whole:  # a double this large has no room for the decimals
        low = low if abs(low) < 10**15 else -(-low // scale) * scale
        high = high if abs(high) < 10**15 else high // scale * scale
    if low > high:
        raise Unenforceable(" and ".join(exact), "no number that can be written is in the range")
    if step is not None and exact:
        first, last = -(-low // int(step)), high // int(step)
        if not 0 <= last - first < _MOST_MULTIPLES:
            raise Unenforceable(
                "multipleOf", f"its range must hold 1 to {_MOST_MULTIPLES:,} multiples"
            )
        return {"enum": [i * int(step) for i in range(first, last + 1)]}
    result: Schema = {"type": "integer" if whole else "number"}
    for key, given, end in (("minimum", lows, low), ("maximum", highs, high)):
        if given:
            result[key] = end if whole else end / scale
    return result | ({} if step is None else {"multipleOf": int(step)})
