"""Lengths of time as people write them, such as `15m` or `1h30m`. A scenario also takes plain seconds."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, WithJsonSchema

from ray_fallback_provider.config.values import Amount

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_TERM = r"(\d{1,9}(?:\.\d+)?) ?(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?|d(?:ays?)?) ?"


def seconds_in(text: str) -> float | None:
    """None unless it is a length with its unit."""
    if not re.fullmatch(f"(?:{_TERM}){{1,4}}", text := text.strip().lower()):
        return None
    return sum(float(number) * _UNITS[unit[0]] for number, unit in re.findall(_TERM, text))


def _in_seconds(value: Any) -> Any:
    if not isinstance(value, str) or re.fullmatch(r"[-+\d.eE_\s]+", value):
        return value
    if (seconds := seconds_in(value)) is None:
        raise ValueError("is not a length of time. Write seconds, or a time like `90s`, `15m`, `6h` or `4d`.")
    return seconds


Seconds = Annotated[Amount, BeforeValidator(_in_seconds), WithJsonSchema({"type": ["number", "string"]})]
