"""Values as people read them."""


def points(value: float | None) -> str:
    return "n/a" if value is None else f"{100 * value:.1f}"


def signed(value: float) -> str:
    return f"{round(100 * value, 1) + 0:+.1f}"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def printable(text: str) -> str:
    """A file's name can hold escape sequences that a terminal would obey."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)
