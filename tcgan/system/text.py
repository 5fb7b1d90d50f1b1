"""Numbers, times and lists as people read them."""

import difflib
import math
import re
import unicodedata
from collections.abc import Iterable, Sequence


def number(value: float | None, digits: int = 3) -> str:
    if value is None or math.isnan(value):
        return "-"
    return f"{value:,.0f}" if abs(value) >= 10 ** (digits - 1) else f"{value:.{digits}g}"


def duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 1.5 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.0f} s"


def listing(names: Iterable[str], most: int = 3) -> str:
    everything = list(names)
    rest = f" and {len(everything) - most:,} more" if len(everything) > most else ""
    return ", ".join(everything[:most]) + rest


def first_line(error: Exception) -> str:
    """The gist of another library's error."""
    return str(error).strip().partition("\n")[0]


def suggest(word: str, choices: Iterable[str]) -> str:
    """Name the choice nearest to a mistyped word, or else list some choices."""
    names = list(choices)
    if nearest := difflib.get_close_matches(word, names, n=1):
        return f"Did you mean {nearest[0]}?"
    return f"Choose from: {listing(names, 25)}."


def markdown(text: str) -> str:
    """Escape a text as one line that Markdown shows as it is."""
    return re.sub(r"[\\`*|<>\[\]&]|(?<!\w)_|_(?!\w)", r"\\\g<0>", " ".join(text.split()))


def markdown_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [map(markdown, headings), ["---"] * len(headings), *(map(markdown, row) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def printable(name: str) -> str:
    """One spelling of a name on every system, with bytes that are not UTF-8 shown as escapes."""
    if name.isascii():
        return name
    return unicodedata.normalize("NFC", name.encode(errors="surrogateescape").decode(errors="backslashreplace"))
