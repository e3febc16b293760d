"""The `pattern` that enforces a JSON string's pattern, format and length together."""

from functools import lru_cache
from typing import Any

from llm_text.grammar.combine import Unenforceable
from llm_text.grammar.patterns import Pattern

_DAY = (
    r"(0[13578]|1[02])-(0[1-9]|[12]\d|3[01])|(0[469]|11)-(0[1-9]|[12]\d|30)|02-(0[1-9]|1\d|2[0-8])"
)
_LEAP_YEAR = r"[1-9]\d(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00"
_DATE = rf"([1-9]\d{{3}}-({_DAY})|({_LEAP_YEAR})-02-29)"
_HOUR = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_HOUR}:[0-5]\d(\.\d{{1,6}})?(Z|[+-]{_HOUR})"
_SPAN = r"T(\d{1,6}H(\d{1,6}M(\d{1,6}S)?)?|\d{1,6}M(\d{1,6}S)?|\d{1,6}S)"
_HOST = r"([a-z0-9]{1,24}(-[a-z0-9]{1,12})?\.){1,3}[a-z]{2,10}"
_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4, _IPV6 = rf"({_BYTE}\.){{3}}{_BYTE}", r"([0-9a-f]{1,4}:){7}[0-9a-f]{1,4}"
_URI = rf"https?://{_HOST}(:[1-9]\d{{1,3}})?(/[A-Za-z0-9._~/?&=+:@-]{{0,120}})?"


def _uuid(version: str, variant: str) -> str:
    digit = "[0-9a-f]"
    return f"{digit}{{8}}-{digit}{{4}}-{version}{digit}{{3}}-{variant}{digit}{{3}}-{digit}{{12}}"


# Each pattern matches a subset of its format. None is any string.
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P(\d{{1,3}}W|(\d{{1,3}}[YM]|\d{{1,6}}D)|(\d{{1,6}}D)?{_SPAN})",
    "email": rf"[A-Za-z0-9_+-]{{1,30}}(\.[A-Za-z0-9_+-]{{1,16}}){{0,2}}@{_HOST}",
    "hostname": _HOST,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "ipvanyaddress": f"({_IPV4}|{_IPV6})",
    "uri": _URI,
    "uri-reference": _URI,
    "uuid": _uuid("[0-9a-f]", "[0-9a-f]"),
    **{f"uuid{n}": _uuid(str(n), "[89ab]") for n in range(1, 9)},
    "base64": "([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{3}=|[A-Za-z0-9+/]{2}==)?",
    **dict.fromkeys(["binary", "password", "path", "file-path", "directory-path"]),
}
# For under a maxLength that the usual form cannot meet.
_SHORT_HOST = r"([a-z0-9]{1,8}\.)?[a-z0-9]{1,16}\.[a-z]{2,6}"
_SHORTER = {
    "email": [rf"[A-Za-z0-9_+-]{{1,30}}@{_SHORT_HOST}"],
    "uri": [rf"https?://{_SHORT_HOST}/[A-Za-z0-9._~/?&=+:@-]{{0,120}}"],
}


def string_rules(schema: dict[str, Any]) -> dict[str, Any]:
    """Rewrite a string's keywords. xgrammar drops a length beside a pattern, so it goes inside."""
    lengths: dict[str, Any] = {
        key: schema[key] for key in ("minLength", "maxLength") if key in schema
    }
    pattern, name = schema.get("pattern"), schema.get("format")
    if name is not None and name not in _FORMATS:
        raise Unenforceable("format", f"{name[:40]!r} is not one of {', '.join(_FORMATS)}")
    if name is not None and (known := _FORMATS[name]):
        if pattern is not None:
            raise Unenforceable("pattern", "it cannot be enforced beside a format")
        pattern = f"^{known}$"
    if pattern is None:
        return lengths
    if within := _within(pattern, name, lengths.get("minLength", 0), lengths.get("maxLength")):
        return {"pattern": within}
    raise Unenforceable(
        " and ".join(lengths), "it cannot be enforced beside this pattern or format"
    )


@lru_cache(256)  # schemas repeat their formats, and requests their schemas
def _within(pattern: str, format: str | None, least: int, most: int | None) -> str | None:
    for i, source in enumerate((pattern, pattern, *_SHORTER.get(format or "", ()))):
        option = Pattern(source)
        if i == 0:
            option.open_free_end()
        if option.limit(least, most):
            return option.rewritten()
    return None
