"""The formats of strings. One that is not listed only annotates, as the specification has it."""

from collections.abc import Mapping

BUILT_IN = frozenset(
    {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
)
"""llguidance enforces these in values, though not in keys."""

EXCLUSIVE = BUILT_IN - {"hostname", "uri"}
"""No string has two of these."""

OUTLINES: Mapping[str, str] = {
    **dict.fromkeys(("date-time", "time", "ipv6", "uri"), ":"),
    "date": "^[0-9-]+$",
    "duration": "^P",
    "email": "@",
    "hostname": "^[^:@/ ]*$",
    "ipv4": "^[0-9.]+$",
    "uuid": "^[0-9a-fA-F]+-",
}
"""A string in which the pattern is not found does not have the format."""

_HEX = "[0-9a-fA-F]"
_BYTE = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"(?:{_BYTE}\.){{3}}{_BYTE}"
_DATE = (
    "[0-9]{4}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])"
    "|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
)
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]+)?(?:Z|[+-]{_CLOCK})"
_LABEL = "[a-zA-Z0-9]+(?:-+[a-zA-Z0-9]+)*"
_HOST = rf"{_LABEL}(?:\.{_LABEL})*"
_EMAIL = rf"[a-zA-Z0-9_+-]+(?:\.[a-zA-Z0-9_+-]+)*@{_LABEL}(?:\.{_LABEL})+"
_POINTER = "(?:/(?:[^~/]|~[01])*)*"
_SCHEME = "[a-zA-Z][a-zA-Z0-9+.-]*:"


def _uri(letters: str, *, relative: bool) -> str:
    """RFC 3986's, without hosts in brackets."""

    def char(more: str) -> str:
        return f"(?:[{letters}0-9._~!$&'()*+,;={more}-]|%{_HEX}{{2}})"

    path = f"(?:/{char(':@')}*)*"
    rooted = f"//(?:{char(':')}*@)?{char('')}*(?::[0-9]*)?{path}|/(?:{char(':@')}+{path})?"
    start = f"{_SCHEME}(?:{rooted}|{char(':@')}+{path})?"
    if relative:
        start = f"(?:{start}|{rooted}|{char('@')}+{path})?"
    return rf"{start}(?:\?{char(':@/?')}*)?(?:#{char(':@/?')}*)?"


def _uuid(version: str, variant: str = "[89abAB]") -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _regex(depth: int) -> str:
    """Regular expressions in the syntax that all engines share, with groups nested this deep."""
    escaped = r"\\[dDwWsSnrt^$.*+?()\[\]{}|/\\-]"
    member = rf"(?:[^\\\[\]^-]|{escaped}|a-[f-z]|A-[F-Z]|[01]-[1-9])"
    class_ = rf"\[\^?{member}+-?\]"
    group = rf"|\((?:\?:)?{_regex(depth - 1)}\)" if depth else ""
    ranges = "|".join(f"{least},[{least}-9]" for least in range(10))
    count = rf"[*+?]|\{{(?:[0-9]{{1,3}},?|{ranges}|[0-9],[1-9][0-9]{{1,2}})\}}"
    return rf"(?:(?:[^\\()\[\]{{}}*+?|^$]|{escaped}|{class_}{group})(?:(?:{count})\??)?|[|^$])*"


_INTERNATIONAL = r"a-zA-Z\u00a0-\ud7ff"
_VARIABLE = r"[a-zA-Z0-9_]+(?:\.[a-zA-Z0-9_]+)*(?::[1-9][0-9]{0,3}|\*)?"

PATTERNS: Mapping[str, str] = {
    name: f"^(?:{pattern})$"
    for name, pattern in {
        "date": _DATE,
        "time": _TIME,
        "date-time": f"{_DATE}T{_TIME}",
        "duration": "P[0-9]+[YMWD]|PT[0-9]+[HMS]",
        "email": _EMAIL,
        "idn-email": _EMAIL,
        "hostname": _HOST,
        "idn-hostname": _HOST,
        "ipv4": _IPV4,
        "ipv6": f"(?:{_HEX}{{1,4}}:){{7}}{_HEX}{{1,4}}",
        "uuid": _uuid(_HEX, _HEX),
        "uri": _uri("a-zA-Z", relative=False),
        "uri-reference": _uri("a-zA-Z", relative=True),
        "iri": _uri(_INTERNATIONAL, relative=False),
        "iri-reference": _uri(_INTERNATIONAL, relative=True),
        "uri-template": (
            rf"(?:[{_INTERNATIONAL}0-9!#$&()*+,./:;=?@\[\]_~-]|%{_HEX}{{2}}"
            rf"|\{{[+#./;?&]?{_VARIABLE}(?:,{_VARIABLE})*\}})*"
        ),
        "regex": _regex(3),
        "json-pointer": _POINTER,
        "relative-json-pointer": f"(?:0|[1-9][0-9]*)(?:#|{_POINTER})",
        # pydantic's own, which it checks when it reads the reply.
        "base64": "(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}[A-Za-z0-9+/=]=)?",
        **{f"uuid{version}": _uuid(version) for version in "1345678"},
    }.items()
}
"""Each takes only strings of its format, and all the usual ones."""
