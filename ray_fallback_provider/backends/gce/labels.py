"""Ray's tags as GCE labels, which hold at most 63 lowercase letters, digits, `_` and `-`.

A tag that fits is stored as it is, as stock Ray stores it. Any other is escaped, marked, and continued in
further labels. The format is stored in the user's project, so it never changes.
"""

import hashlib
import re
from collections.abc import Mapping
from itertools import count

MAX_LABELS = 64

_LENGTH = 63
_MARK = "x--"
_KEY = re.compile(r"[a-z][a-z0-9_-]{0,62}")
_VALUE = re.compile(r"[a-z0-9_-]{0,63}")
_KEY_END = "_-"  # no escape looks like this


def is_label(key: str, value: str) -> bool:
    """Whether GCE takes it. It also allows lowercase letters outside ASCII."""

    def fold(text: str) -> str:
        return "".join("a" if c.isalpha() and not c.isascii() and c == c.lower() else c for c in text)

    return bool(_KEY.fullmatch(fold(key)) and _VALUE.fullmatch(fold(value)))


def encode(tags: Mapping[str, str]) -> dict[str, str]:
    labels = {}
    for key, value in tags.items():
        if _is_plain(key) and _VALUE.fullmatch(value) and not value.startswith(_MARK):
            labels[key] = value
            continue
        first = key if _is_plain(key) else _piece(key, 0)
        text = _MARK + ("" if _is_plain(key) else _escape(key) + _KEY_END) + _escape(value)
        for index, start in enumerate(range(0, len(text), _LENGTH)):
            labels[_piece(key, index) if index else first] = text[start : start + _LENGTH]
    return labels


def decode(labels: Mapping[str, str]) -> dict[str, str]:
    """A label that somebody else wrote comes back as it is."""
    tags = {}
    for key, value in labels.items():
        if key.startswith(_MARK) and not key.endswith("-0"):
            continue
        try:
            name, text = _read(labels, key) if value.startswith(_MARK) else (key, value)
        except ValueError:
            name, text = key, value
        tags[name] = text
    return tags


def with_tags(labels: Mapping[str, str], tags: Mapping[str, str]) -> dict[str, str]:
    """`labels` with these tags added or overwritten. No piece of an overwritten value stays behind."""
    stems = tuple(map(_stem, tags))
    return {key: value for key, value in labels.items() if not key.startswith(stems)} | encode(tags)


def _read(labels: Mapping[str, str], first: str) -> tuple[str, str]:
    stem = first.removesuffix("0") if first.startswith(_MARK) else _stem(first)
    text = labels[first].removeprefix(_MARK)
    for index in count(1):
        if f"{stem}{index}" not in labels:
            break
        text += labels[f"{stem}{index}"]
    if not first.startswith(_MARK):
        return first, _unescape(text)
    key, value = text.split(_KEY_END)
    return _unescape(key), _unescape(value)


def _is_plain(key: str) -> bool:
    return bool(_KEY.fullmatch(key)) and not key.startswith(_MARK)


def _stem(key: str) -> str:
    return f"{_MARK}{hashlib.sha256(key.encode()).hexdigest()[:12]}-"


def _piece(key: str, index: int) -> str:
    return f"{_stem(key)}{index}"


def _escape(text: str) -> str:
    return re.sub(rb"[^a-z0-9-]", lambda match: b"_%02x" % match[0][0], text.encode()).decode()


def _unescape(text: str) -> str:
    return re.sub(rb"_(.{0,2})", lambda match: bytes([int(match[1], 16)]), text.encode()).decode()
