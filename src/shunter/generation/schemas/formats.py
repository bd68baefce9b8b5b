"""Patterns for the values of `format`. Any other value is a note, as JSON Schema has it."""

_HEX = "[0-9a-fA-F]"
_YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = (
    r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])"
    r"|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
)
_DATE = rf"(?:{_YEAR}-{_DAY}|(?:\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_MINUTE = r"(?:[01]\d|2[0-3]):[0-5]\d"
# Neither Python nor JavaScript reads a leap second.
_TIME = rf"{_MINUTE}:[0-5]\d(?:\.\d+)?(?:[Zz]|[+-]{_MINUTE})"
_HOURS = r"T(?:\d+H(?:\d+M(?:\d+S)?)?|\d+M(?:\d+S)?|\d+S)"
_DAYS = r"(?:\d+Y(?:\d+M(?:\d+D)?)?|\d+M(?:\d+D)?|\d+D)"

_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_WORD = f"{_HEX}{{1,4}}"


def _words(most: int) -> str:
    return f"(?:{_WORD}(?::{_WORD}){{0,{most - 1}}})?" if most else ""


_SHORTENED = "|".join(f"{_words(before)}::{_words(7 - before)}" for before in range(8))
_IPV6 = f"(?:{_WORD}(?::{_WORD}){{7}}|{_SHORTENED})"
_IPV4_PREFIXED = rf"{_IPV4}(?:/(?:3[0-2]|[12]?\d))?"
_IPV6_PREFIXED = rf"{_IPV6}(?:/(?:12[0-8]|1[01]\d|[1-9]?\d))?"
_LABEL = "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"


def _uri_text(extra: str) -> str:
    return rf"(?:[\w.~!$&'()*+,;={extra}-]|%{_HEX}{{2}})"


_PATH = f"{_uri_text(':@/')}*"
_AUTHORITY = rf"(?:{_uri_text(':')}*@)?(?:\[{_IPV6}\]|{_uri_text('')}*)(?::\d*)?"
_URI = (
    f"[a-zA-Z][a-zA-Z0-9+.-]*:(?://{_AUTHORITY}(?:/{_PATH})?|/?(?:{_uri_text(':@')}{_PATH})?)"
    rf"(?:\?{_uri_text(':@/?')}*)?(?:#{_uri_text(':@/?')}*)?"
)


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(last_two: str) -> str:
    digit = f"[A-Za-z0-9{last_two}]"
    return f"(?:{digit}{{4}})*(?:{digit}{{2}}==|{digit}{{3}}=)?"


_AGREED = {
    "date": _DATE,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": rf"P(?:{_DAYS}(?:{_HOURS})?|{_HOURS}|\d+W)",
    "email": rf"{_ATOM}(?:\.{_ATOM})*@{_LABEL}(?:\.{_LABEL})+",
    "hostname": rf"{_LABEL}(?:\.{_LABEL})*",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uri": _URI,
    "uuid": _uuid(_HEX, _HEX),
}
# Libraries differ on these, so a pattern beside one says what is meant. Zod's time has no zone.
_DISPUTED = {
    "time": _TIME,
    **{f"uuid{version}": _uuid(str(version), "[89abAB]") for version in range(1, 9)},
    "base64": _base64("+/"),
    "base64url": _base64("_-"),
    "fraction": r"[+-]?\d+(?:/[1-9]\d*|\.\d+)?",
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    **dict.fromkeys(("ipv4interface", "ipv4network"), _IPV4_PREFIXED),
    **dict.fromkeys(("ipv6interface", "ipv6network"), _IPV6_PREFIXED),
    **dict.fromkeys(("ipvanyinterface", "ipvanynetwork"), f"{_IPV4_PREFIXED}|{_IPV6_PREFIXED}"),
}


def format_pattern(name: object, *, beside_pattern: bool) -> str | None:
    known = _AGREED if beside_pattern else _AGREED | _DISPUTED
    return f"^(?:{known[name]})$" if isinstance(name, str) and name in known else None
