"""What a certificate says, in RabbitMQ's spelling: users are named by it.

The DER is read here because that spelling depends on each value's ASN.1 type, which neither `ssl` nor
`cryptography` tells. OpenSSL has parsed every certificate that comes here.
"""

import base64
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Final, NamedTuple

_PEM: Final = re.compile(rb"^-----BEGIN (?:TRUSTED |X509 )?CERTIFICATE-----([^-]*)-----END", re.MULTILINE)
_COMMON_NAME: Final = "2.5.4.3"
_ALTERNATIVE_NAMES: Final = "2.5.29.17"
_USER_ID: Final = "0.9.2342.19200300.100.1.1"
# Any other attribute goes by its number, streetAddress too.
_ATTRIBUTE_NAMES: Final = {
    _COMMON_NAME: "CN",
    "2.5.4.4": "SN",
    "2.5.4.5": "SERIALNUMBER",
    "2.5.4.6": "C",
    "2.5.4.7": "L",
    "2.5.4.8": "ST",
    "2.5.4.10": "O",
    "2.5.4.11": "OU",
    "2.5.4.12": "TITLE",
    "2.5.4.42": "GIVENNAME",
    "2.5.4.43": "INITIALS",
    "2.5.4.44": "GENERATIONQUALIFIER",
    "2.5.4.65": "PSEUDONYM",
    "1.2.840.113549.1.9.1": "EMAILADDRESS",
    "0.9.2342.19200300.100.1.25": "DC",
    _USER_ID: "UID",
}
# By tag: UTF8String, PrintableString, TeletexString, UniversalString and BMPString.
_DIRECTORY_STRINGS: Final = {12: "utf-8", 19: "latin-1", 20: "latin-1", 28: "utf-32-be", 30: "utf-16-be"}
_IA5_STRING, _UTC_TIME = 22, 23
_VERSION = _OTHER_NAME = 0xA0
_EXTENSIONS: Final = 0xA3
_SPECIAL: Final = re.compile(rb'([,+"\\<>;]|\A[ #]| \Z)|[^ -}]')


class _Value(NamedTuple):
    tag: int
    content: bytes
    encoded: bytes

    @property
    def items(self) -> list["_Value"]:
        return list(_values(self.content))

    @property
    def identifier(self) -> str:
        numbers = [0]
        for byte in self.content:
            numbers[-1] = numbers[-1] << 7 | byte & 127
            if byte < 128:
                numbers.append(0)
        first = min(numbers[0] // 40, 2)
        return ".".join(map(str, (first, numbers[0] - 40 * first, *numbers[1:-1])))

    @property
    def text(self) -> str:
        return self.content.decode(_DIRECTORY_STRINGS.get(self.tag, "latin-1"))


def _values(data: bytes) -> Iterator[_Value]:
    at = 0
    while at < len(data):
        tag, size = data[at : at + 2]
        start = at + 2
        if size >= 128:
            start += size - 128
            size = int.from_bytes(data[at + 2 : start])
        yield _Value(tag, data[start : start + size], data[at : start + size])
        at = start + size


class Certificate:
    """Whatever it cannot read raises ValueError."""

    def __init__(self, der: bytes) -> None:
        whole, *_ = _values(der)
        signed, *_ = whole.items
        fields = [one for one in signed.items if one.tag != _VERSION]
        self.der = whole.encoded
        self._serial_number, _, self._issuer, self._validity, self._subject, *self._rest = fields

    @property
    def serial_number(self) -> str:
        return self._serial_number.content.hex().upper().lstrip("0") or "0"

    @property
    def subject(self) -> str:
        return _distinguished_name(self._subject)

    @property
    def issuer(self) -> str:
        return _distinguished_name(self._issuer)

    @property
    def validity(self) -> tuple[datetime, datetime]:
        start, end = map(_time, self._validity.items)
        return start, end

    @property
    def common_names(self) -> list[str]:
        attributes = (one.items for part in self._subject.items for one in part.items)
        return [value.text for kind, value in attributes if kind.identifier == _COMMON_NAME]

    @property
    def other_names(self) -> list[str | None]:
        """Among the alternative names, such as a Windows principal. None for one that is not text."""
        lists = (one for field in self._rest if field.tag == _EXTENSIONS for one in field.items)
        extensions = (one.items for extensions in lists for one in extensions.items)
        found = (
            one
            for kind, *_, value in extensions
            if kind.identifier == _ALTERNATIVE_NAMES
            for one in value.items
        )
        others = (name.items for names in found for name in names.items if name.tag == _OTHER_NAME)
        values = (value for _, wrapper in others for value in wrapper.items)
        return [one.text if one.tag in (*_DIRECTORY_STRINGS, _IA5_STRING) else None for one in values]


def in_pem(content: bytes) -> list[Certificate]:
    """Raises ValueError."""
    return [
        Certificate(base64.b64decode(text)) for text in _PEM.findall(content.removeprefix(b"\xef\xbb\xbf"))
    ]


def _time(value: _Value) -> datetime:
    century = "" if value.tag != _UTC_TIME else "20" if value.text < "50" else "19"
    return datetime.strptime(century + value.text, "%Y%m%d%H%M%S%z").astimezone(UTC)


def _distinguished_name(name: _Value) -> str:
    return ",".join("+".join(map(_attribute, part.items)) for part in reversed(name.items))


def _attribute(attribute: _Value) -> str:
    kind, value = attribute.items
    number = kind.identifier
    is_typed = number in _ATTRIBUTE_NAMES and number != _USER_ID  # Erlang knows what these hold.
    text = value.text if is_typed or value.tag in _DIRECTORY_STRINGS else _as_erlang_prints(value.encoded)
    escaped = _SPECIAL.sub(lambda found: b"\\" + (found[1] or b"%02X" % found[0][0]), text.encode())
    return f"{_ATTRIBUTE_NAMES.get(number, number)}={escaped.decode()}"


def _as_erlang_prints(data: bytes) -> str:
    """A binary of numbers, folded as `~p` folds it."""
    lines = ["<<"]
    for item in (*(f"{number}," for number in data[:-1]), str(data[-1])):
        if len(lines[-1]) + len(item) > 79:
            lines.append("  ")
        lines[-1] += item
    return "\n".join(lines) + ">>"
