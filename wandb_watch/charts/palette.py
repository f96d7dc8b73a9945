"""Colours that readers with any common colour blindness can tell apart."""

from __future__ import annotations

# Okabe and Ito's set, without its yellow, which is faint on white.
CATEGORIES = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#000000")
HEALTHY, FAILED, MUTED = "#0072b2", "#d55e00", "#8a919c"

# Viridis, whose lightness rises evenly. Red is not on it, and is kept for values that are not finite.
RAMP = ("#440154", "#472d7b", "#3b528b", "#2c728e", "#21918c", "#28ae80", "#5ec962", "#addc30", "#fde725")
NONFINITE = "#e8112d"


def depth_colours(count: int, short_by: float = 1.5) -> list[str]:
    """A colour for each of `count` blocks, dark to light. A line stops short of the ramp's yellow."""
    stops = [bytes.fromhex(colour[1:]) for colour in RAMP]
    colours = []
    for i in range(count):
        low, share = divmod(i / max(count - 1, 1) * (len(stops) - 1 - short_by), 1)
        pairs = zip(stops[int(low)], stops[int(low) + 1], strict=True)
        colours.append("#" + bytes(round(a + (b - a) * share) for a, b in pairs).hex())
    return colours
