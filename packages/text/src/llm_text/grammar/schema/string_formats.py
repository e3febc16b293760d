"""The values of `format` that are enforced, each as the grammar of the standard that defines it."""

from functools import cache

from llm_text.grammar.regex import tree
from llm_text.grammar.regex.parser import parse
from llm_text.grammar.regex.tree import Regex

_HEX = "[0-9a-fA-F]"

# RFC 3339. There is no year 0, and a leap second ends a day of UTC.
_DAY = r"(0[13578]|1[02])-(0[1-9]|[12]\d|3[01])|(0[469]|11)-(0[1-9]|[12]\d|30)"
_FOURS = "(0[48]|[2468][048]|[13579][26])"
_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_DATE = rf"({_YEAR}-({_DAY}|02-(0[1-9]|1\d|2[0-8]))|(\d\d{_FOURS}|{_FOURS}00)-02-29)"
_HOUR = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"({_HOUR}:[0-5]\d(\.\d+)?([Zz]|[+-]{_HOUR})|23:59:60(\.\d+)?([Zz]|\+00:00))"
_SPAN = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_DURATION = rf"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_SPAN})?|{_SPAN}|\d+W)"

# RFC 2673, RFC 4291 and RFC 1123.
_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"({_BYTE}\.){{3}}{_BYTE}"
_GROUP = f"{_HEX}{{1,4}}"
_LAST_TWO = f"({_GROUP}:{_GROUP}|{_IPV4})"


def _shortened(before: int, after: str) -> str:
    """An IPv6 address with at most `before` groups before its two colons."""
    return f"(({_GROUP}:){{0,{before - 1}}}{_GROUP})?::{after}" if before else f"::{after}"


_IPV6 = "({})".format(
    "|".join(
        [
            f"({_GROUP}:){{6}}{_LAST_TWO}",
            *(_shortened(n, f"({_GROUP}:){{{5 - n}}}{_LAST_TWO}") for n in range(6)),
            _shortened(6, _GROUP),
            _shortened(7, ""),
        ]
    )
)
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"

_NOT_ASCII = r"\u00a0-\ud7ff\uf900-\ufdcf\ufdf0-\uffef\u{10000}-\u{efffd}"


def _email(more: str) -> str:
    """RFC 5321's Mailbox, or with more characters RFC 6531's."""
    atom, letter = rf"[\w!#$%&'*+/=?^`{{|}}~{more}-]+", f"[A-Za-z0-9{more}]"
    local = rf'({atom}(\.{atom})*|"([ !#-\[\]-~{more}]|\\[ -~])*")'
    label = f"{letter}+(-+{letter}+)*"
    return rf"{local}@({label}(\.{label})*|\[({_IPV4}|IPv6:{_IPV6})\])"


def _uri(more: str, may_be_relative: bool) -> str:
    """RFC 3986's URI, or with more characters RFC 3987's."""

    def run(extra: str) -> str:
        return rf"([\w.~!$&'()*+,;={more}{extra}-]|%{_HEX}{{2}})"

    literal = rf"\[({_IPV6}|[vV]{_HEX}+\.[\w.~!$&'()*+,;=:-]+)\]"
    path = f"(/{run(':@/')}*)?"
    with_host = rf"//({run(':')}*@)?({literal}|{run('')}*)(:\d*)?{path}"
    absolute = f"{with_host}|/({run(':@')}+{path})?"
    start = f"[A-Za-z][A-Za-z0-9+.-]*:({absolute}|{run(':@')}+{path})?"
    if may_be_relative:
        start = f"({start}|{absolute}|{run('@')}+{path})?"
    return rf"{start}(\?{run(':@/?')}*)?(#{run(':@/?')}*)?"


# RFC 6570 and RFC 6901.
_VARIABLE = rf"(\w|%{_HEX}{{2}})(\.?(\w|%{_HEX}{{2}}))*(:[1-9]\d{{0,3}}|\*)?"
_TEMPLATE = (
    rf"([!#$&-;=?-\[\]_a-z~{_NOT_ASCII}]|%{_HEX}{{2}}"
    rf"|\{{[+#./;?&=,!@|]?{_VARIABLE}(,{_VARIABLE})*\}})*"
)
_POINTER = "(/([^/~]|~[01])*)*"


def _regular_expression(depth: int) -> str:
    """Those expressions that all engines take, with groups nested up to `depth`."""
    escape = rf"\\([dDwWsSfnrtv]|[^A-Za-z0-9]|x{_HEX}{{2}}|u{_HEX}{{4}})"
    spans = (("0-9", "0123456789"), ("a-z", "abcdefghijklmnopqrstuvwxyz"))
    pairs = [f"{c}-[{c}-{name[-1]}]" for name, members in spans for c in members]
    ranges = "|".join([*pairs, *(pair.upper() for pair in pairs[10:]), "[ !]-~"])
    members = rf"\[(\^-?|-|[^\\\]^-]|{escape}|{ranges})([^\\\]-]|{escape}|{ranges})*-?\]"
    ordered = "|".join(f"{n},[{n}-9]" for n in range(10))
    counts = rf"\d{{1,4}},?|{ordered}|\d,[1-9]\d{{1,3}}|\d\d,[1-9]\d{{2,3}}"
    group = rf"|\((\?[:=!])?{_regular_expression(depth - 1)}\)" if depth else ""
    atom = rf"[^\\^$|?*+()\[{{]|{escape}|{members}{group}"
    return rf"(({atom})(([*+?]|\{{({counts})\}})\??)?|[$^|]|\\[bB])*"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": _DURATION,
    "email": _email(""),
    "idn-email": _email(_NOT_ASCII),
    "hostname": _HOST,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uri": _uri("", False),
    "uri-reference": _uri("", True),
    "iri": _uri(_NOT_ASCII, False),
    "iri-reference": _uri(_NOT_ASCII, True),
    "uri-template": _TEMPLATE,
    "uuid": _uuid(_HEX, _HEX),
    "json-pointer": _POINTER,
    "relative-json-pointer": rf"(0|[1-9]\d*)(#|{_POINTER})",
    "regex": _regular_expression(4),
    # pydantic's
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    **{f"uuid{n}": _uuid(str(n), "[89abAB]") for n in range(1, 9)},
    "base64": "([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{3}=|[A-Za-z0-9+/]{2}==)?",
}
UNENFORCEABLE = {"idn-hostname"}  # its rules look across characters, and into Punycode


@cache
def strings_of(name: str) -> Regex:
    longest = tree.length(0, 253) if name == "hostname" else tree.ANYTHING
    return tree.both(parse(FORMATS[name]), longest)
