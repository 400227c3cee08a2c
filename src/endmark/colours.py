"""Colours for a terminal."""

import re

# Plain colour codes, because importing rich would add a third to the time of a check.
_CODES = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "cyan": 36}
_ANY_CODE = re.compile("\x1b\\[[0-9;]+m")


def style(text: str, *names: str) -> str:
    return f"\x1b[{';'.join(str(_CODES[name]) for name in names)}m{text}\x1b[0m"


def unstyled(text: str) -> str:
    return _ANY_CODE.sub("", text)
