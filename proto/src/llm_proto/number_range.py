"""A set of JSON numbers: an interval, of multiples or of what is no multiple."""

import math
from collections.abc import Iterator
from fractions import Fraction

import msgspec

_MOST_TRIED = 1024  # multiples in a row, for one that avoids the other steps
SPARE_ZEROS = 2  # that may follow the decimals which a multiple needs


class NumberRange(msgspec.Struct, frozen=True, cache_hash=True, omit_defaults=True):
    """The numbers from `low` to `high`, both included. None is no bound."""

    low: Fraction | None = None
    high: Fraction | None = None
    step: Fraction | None = None  # all are multiples of it
    not_steps: tuple[Fraction, ...] = ()  # none is a multiple of any
    is_integer: bool = False  # they are written with no decimal point

    def meet(self, other: "NumberRange") -> "NumberRange | None":
        """The intersection, or None if it is empty."""
        low = max((x for x in (self.low, other.low) if x is not None), default=None)
        high = min((x for x in (self.high, other.high) if x is not None), default=None)
        if low is not None and high is not None and low > high:
            return None
        step = self.step or other.step
        if self.step and other.step:
            a, b = self.step, other.step
            step = Fraction(
                math.lcm(a.numerator, b.numerator), math.gcd(a.denominator, b.denominator)
            )
        not_steps = tuple(dict.fromkeys(self.not_steps + other.not_steps))
        result = NumberRange(low, high, step, not_steps, self.is_integer or other.is_integer)
        if not result.has_any(low, high):
            return None
        is_point = low is not None and low == high
        return NumberRange(low, high, is_integer=result.is_integer) if is_point else result

    def __contains__(self, value: Fraction) -> bool:
        return (
            (self.low is None or self.low <= value)
            and (self.high is None or value <= self.high)
            and not (self.step and value % self.step)
            and all(value % step for step in self.not_steps)
        )

    def has_any(self, low: Fraction | None, high: Fraction | None, is_open: bool = False) -> bool:
        """Whether a member is between two bounds. `is_open` leaves out the upper one."""
        if self.low is not None and (low is None or low < self.low):
            low = self.low
        if self.high is not None and (high is None or self.high < high):
            high, is_open = self.high, False
        if self.step and not all(self.step % other for other in self.not_steps):
            return False
        if low is None or high is None:
            return True
        if not self.step:
            return low < high or (low == high and not is_open and low in self)
        first = math.ceil(low / self.step)
        end = math.ceil(high / self.step) if is_open else high // self.step + 1
        if not self.not_steps:
            return first < end
        return any(True for _ in self._factors(first, min(end, first + _MOST_TRIED)))

    def may_begin(self, text: bytes) -> bool:
        """Whether some member is written so at first. They are written with no exponent."""
        is_negative, (whole, point, decimals) = text[:1] == b"-", text.lstrip(b"-").partition(b".")
        sizes = self._mirrored() if is_negative else self
        if is_negative and sizes.high is not None and sizes.high <= 0:
            return False
        if not whole:
            return not point and sizes.has_any(Fraction(0), None)
        if not (whole + decimals).isdigit() or (len(whole) > 1 and whole[:1] == b"0"):
            return False
        unit = Fraction(1, 10 ** len(decimals))
        low = int(whole + decimals) * unit
        if point and (self.is_integer or self._has_idle_zeros(len(decimals))):
            return False
        while not sizes.has_any(low, low + unit, is_open=True):
            if point or not low or not sizes.has_any(low, None):
                return False
            low, unit = low * 10, unit * 10  # with one more digit
        return True

    def next_digits(self, text: bytes, width: int) -> set[int]:
        """Each numeral of `width` digits after which `may_begin` holds, all found at once."""
        whole, point, decimals = text.lstrip(b"-").partition(b".")
        places, count = len(decimals) + width if point else 0, 10**width
        if not self.may_begin(text) or whole + point == b"0" or self._has_idle_zeros(places):
            return set()
        sizes = self._mirrored() if text[:1] == b"-" else self
        zero = int(whole + decimals or b"0") * count
        first, unit = zero or (0 if whole else count // 10), Fraction(1, 10**places)
        found = sizes._cells(first, zero + count, unit)
        while not point and len(found) < zero + count - first:
            if not sizes.has_any(first * (unit := unit * 10), None):  # with one more digit
                break
            found |= sizes._cells(first, zero + count, unit)
        if not whole and width == 1 and self.may_begin(text + b"0"):
            found.add(0)
        return {cell - zero for cell in found}

    def is_written(self, text: bytes) -> bool:
        """Whether this is the whole of a member."""
        return text[-1:].isdigit() and self.may_begin(text) and Fraction(text.decode()) in self

    def _cells(self, first: int, end: int, unit: Fraction) -> set[int]:
        """Each `i` from `first` to `end` with a member from `i * unit` to the next."""
        low = first * unit if self.low is None else max(first * unit, self.low)
        first, end = low // unit, end if self.high is None else min(end, self.high // unit + 1)
        step, unsure = self.step or 0, range(first, end)
        if step * 2 ** len(self.not_steps) <= unit:  # no gap between members is wider
            sure, unsure = set(unsure[1:-1]), unsure[:: max(len(unsure) - 1, 1)]
        elif step * 16 >= unit:
            stop = math.ceil(end * unit / step)
            stop = stop if self.high is None else min(stop, self.high // step + 1)
            times, over = (step / unit).as_integer_ratio()
            return {i * times // over for i in self._factors(math.ceil(low / step), stop)}
        else:
            sure = set()
        return sure | {i for i in unsure if self.has_any(i * unit, (i + 1) * unit, is_open=True)}

    def _factors(self, first: int, end: int) -> Iterator[int]:
        """Those from `first` to `end` whose product with `step` is no multiple of the others."""
        factors = iter(range(first, end))
        for other in self.not_steps:
            period = ((self.step or 0) / other).denominator
            factors = filter(period.__rmod__, factors)
        return factors

    def _has_idle_zeros(self, decimals: int) -> bool:
        return bool(self.step and decimals > decimal_places(self.step) + SPARE_ZEROS)

    def _mirrored(self) -> "NumberRange":
        low, high = (None if end is None else -end for end in (self.high, self.low))
        return NumberRange(low, high, self.step, self.not_steps, self.is_integer)


def decimal_places(value: Fraction) -> int:
    """How many decimals a number has, which was written in decimal."""
    twos = (value.denominator & -value.denominator).bit_length() - 1
    return max(twos, round(math.log(value.denominator >> twos, 5)))
