"""Memory sizes are binary, so 24G is a 24 GiB card. Rates are decimal."""

import re
from decimal import Decimal

from ntbench.common.errors import InputError

KIB, MIB, GIB, TIB = 2**10, 2**20, 2**30, 2**40
MAX_BUDGET_BYTES = 1024 * TIB

_UNITS = {"k": KIB, "m": MIB, "g": GIB, "t": TIB}
_SIZE = re.compile(r"([0-9]{1,18})(?:([.,])([0-9]{1,9}))?\s*(?:([kmgt])(?:i?b|i)?|(b))?")
_EXAMPLE = "Write a size such as 24G, 512M or 1.5G."


def parse_size(text: str) -> int:
    match = _SIZE.fullmatch(text.strip().lower())
    if not match:
        raise InputError(f"{text!r} is not a size.", _EXAMPLE)
    whole, separator, fraction, unit, in_bytes = match.groups()
    if separator == "," and len(fraction) == 3 and int(whole):
        raise InputError(
            f"The comma in the size {text!r} could mark thousands or decimals.",
            f"Write {whole}{fraction} or {whole}.{fraction} before the unit.",
        )
    number = Decimal(f"{whole}.{fraction or 0}")
    if not unit and not in_bytes and 0 < number < MIB:
        raise InputError(f"The size {text!r} has no unit.", _EXAMPLE)
    return int(number * _UNITS.get(unit, 1))


def format_size(size_bytes: float) -> str:
    for name, unit in (("TiB", TIB), ("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if size_bytes >= unit:
            return f"{size_bytes / unit:.1f}".removesuffix(".0") + f" {name}"
    return f"{size_bytes:.0f} B"


def format_rate(bytes_per_s: float) -> str:
    gb_per_s = bytes_per_s / 1e9
    return f"{gb_per_s:.0f} GB/s" if gb_per_s >= 100 else f"{gb_per_s:.3g} GB/s"


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step
