"""When plans are compiled to native code. One setting serves the whole process."""

from typing import Literal, get_args

# "hot": in the background, once a plan has earned it. "always": before a plan first runs. "never": not at all.
Mode = Literal["hot", "always", "never"]
MODES: tuple[Mode, ...] = get_args(Mode)

_mode: Mode = "hot"


def set_mode(mode: Mode) -> None:
    """Applies to plans that are not compiled yet."""
    global _mode
    if mode not in MODES:
        raise ValueError(f"the compile mode {mode!r} is not one of {', '.join(MODES)}.")
    _mode = mode


def current_mode() -> Mode:
    return _mode
