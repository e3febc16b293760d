"""The terminals that spell the numbers of a range."""

import math
import sys
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache

from llm_proto.number_range import SPARE_ZEROS, NumberRange, decimal_places
from llm_text.grammar.spelling import between

_WHOLE, _ANY_DECIMALS = "(0|[1-9][0-9]*)", r"(\.[0-9]+)?"
ANY_DECIMAL = f"/-?{_WHOLE}{_ANY_DECIMALS}/"  # for a range that the guard enforces
# A number beyond these would be read as 0 or as infinity.
_SMALLEST, _LARGEST = Fraction(repr(math.ulp(0))), Fraction(repr(sys.float_info.max))
_MOST_EXPONENT, _GUARDED_DIGITS = 324, 32
_SHORT_EXPONENT = "[eE][+-]?0?[0-9]{1,2}"


def needs_guard(numbers: NumberRange) -> bool:
    """Whether a rule on multiples says more than how many decimals there may be."""
    step = numbers.step
    return bool(numbers.not_steps or (step and step != Fraction(1, 10 ** decimal_places(step))))


def with_bounds(numbers: NumberRange) -> NumberRange:
    """A model that misses multiple after multiple must come to an end, so it needs bounds."""
    sizes = (abs(x) for x in (numbers.low, numbers.high, numbers.step) if x is not None)
    most = max(sizes, default=Fraction(1)) * 1000 + 10**_GUARDED_DIGITS
    return numbers.meet(NumberRange(-most, most)) or numbers


@lru_cache(1024)
def number_terminal(numbers: NumberRange) -> str:
    """An expression of Lark, for a range that needs no guard."""
    low, high = numbers.low, numbers.high
    if low is not None and low == high:
        return _point(low, numbers.is_integer)
    options = []
    if numbers.has_any(Fraction(0), None):
        options.append(_sizes(numbers, max(low or Fraction(0), Fraction(0)), high))
    if numbers.has_any(None, Fraction(0), is_open=True):
        least = Fraction(0) if high is None else max(-high, Fraction(0))
        options.append(f'"-" ({_sizes(numbers, least, None if low is None else -low)})')
    is_symmetric = len(options) == 2 and options[1] == f'"-" ({options[0]})'
    return f'"-"? ({options[0]})' if is_symmetric else " | ".join(options)


def _point(value: Fraction, is_integer: bool) -> str:
    whole, decimals = _digits(abs(value))
    sign, zeros = "-" * (value < 0), f"0{{0,{SPARE_ZEROS}}}"
    if is_integer:
        return f'"{sign}{whole}"'
    plain = rf"{whole}\.{decimals}{zeros}" if decimals else rf"{whole}(\.0{zeros})?"
    shortest = repr(float(abs(value))).replace(".", r"\.").replace("+", r"\+?")
    return f"/{sign}({plain}|{shortest})/" if "e" in shortest else f"/{sign}{plain}/"


def _sizes(numbers: NumberRange, low: Fraction, high: Fraction | None) -> str:
    """The numbers with no sign from `low` to `high`."""
    decimals = _ANY_DECIMALS
    if numbers.step:
        places = decimal_places(numbers.step)
        needed = f"[0-9]{{1,{places}}}" if places else "0"
        decimals = "" if numbers.is_integer else rf"(\.{needed}0{{0,{SPARE_ZEROS}}})?"
    plain = [f"/{_WHOLE}{decimals}/"]
    plain += [f"/{_above(low, True)}/"] if low else []
    plain += [] if high is None else [f"~/{_above(high, False)}/"]
    options = [" & ".join(plain)]
    if numbers.step:
        return options[0]
    # Only with one digit before the point does the order of numbers follow from their spelling.
    least, most = max(low, _SMALLEST), _LARGEST if high is None else min(high, _LARGEST)
    if least <= most:
        options.append(f"/{_scientific(least, True)}/ & ~/{_scientific(most, False)}/")
    if low <= _SMALLEST and high is None:
        mantissa = rf"([1-9][0-9]*{_ANY_DECIMALS}|0\.0*[1-9][0-9]*)" if low else _WHOLE + decimals
        options.append(f"/{mantissa}{_SHORT_EXPONENT}/")
    return " | ".join(options)


def _digits(value: Fraction) -> tuple[int, str]:
    places = decimal_places(value)
    whole, rest = divmod(int(value * 10**places), 10**places)
    return whole, f"{rest:0{places}}" if places else ""


def _above(bound: Fraction, or_equal: bool) -> str:
    """The numbers with no sign and no exponent that are above a bound."""
    whole, decimals = _digits(bound)
    width = len(str(whole + 1))
    larger = f"{_at_least(whole + 1, width)}|[1-9][0-9]{{{width},}}"
    return f"({larger}){_ANY_DECIMALS}|{whole}{_decimals_above(decimals, or_equal)}"


def _at_least(low: int, width: int) -> str:
    """`between(low, 99...9)`, with no deep nesting for a long run of zeros, as 1e300 + 1 has."""
    head = str(low - 1).rstrip("0")
    if (zeros := width - len(head)) < 32:
        return between(low, 10**width - 1, width)
    digits = len(head)
    larger = f"|{between(int(head) + 1, 10**digits - 1, digits)}[0-9]{{{zeros}}}"
    runs = "|".join(f"0{{{n}}}[1-9][0-9]{{{zeros - n - 1}}}" for n in range(zeros))
    return f"{head}({runs})" + (larger if head.strip("9") else "")


def _decimals_above(decimals: str, or_equal: bool) -> str:
    """A point and decimals, or neither, whose value is above that of those given."""
    if not decimals:
        return _ANY_DECIMALS if or_equal else r"\.0*[1-9][0-9]*"
    digits = decimals.lstrip("0")
    rest = "[0-9]*" if or_equal else "0*[1-9][0-9]*"
    for digit in reversed(digits):
        rest = f"9{rest}" if digit == "9" else f"({digit}{rest}|[{int(digit) + 1}-9][0-9]*)"
    if zeros := len(decimals) - len(digits):
        rest = f"(0{{{zeros}}}{rest}|0{{0,{zeros - 1}}}[1-9][0-9]*)"
    return rf"\.{rest}"


def _scientific(bound: Fraction, or_equal: bool) -> str:
    """The numbers like 1.5e-9 that are above a positive bound."""
    whole, decimals = _digits(bound)
    exponent = Decimal(f"{whole}.{decimals}").adjusted()
    first, rest = _digits(bound / Fraction(10) ** exponent)
    mantissa = f"{first}{_decimals_above(rest, or_equal)}"
    mantissa += f"|[{first + 1}-9]{_ANY_DECIMALS}" if first < 9 else ""
    larger = _exponents(exponent + 1, _MOST_EXPONENT)
    return f"[1-9]{_ANY_DECIMALS}[eE]({larger})|({mantissa})[eE]({_exponents(exponent, exponent)})"


def _exponents(low: int, high: int) -> str:
    sides = (r"\+?", max(low, 0), high), ("-", max(-high, 0), -low)
    return "|".join(
        sign + between(least, min(most, 10**width - 1), width)
        for sign, least, most in sides
        for width in (1, 2, 3)
        if least <= min(most, 10**width - 1)
    )
