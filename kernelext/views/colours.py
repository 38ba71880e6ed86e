"""This module holds colours that suit both a light page and a dark one."""

from collections.abc import Iterable
from itertools import cycle

from kernelext.model import Origin, Place

Colours = dict[Place, str]

INK = "#7d8590"  # of a figure's labels
# These are from Okabe and Ito's and Paul Tol's palettes for colour blindness, with unlike ones
# adjacent. They are only stripes and tints behind text, so one set serves light and dark themes.
PALETTE = ("#3d9be9", "#e69f00", "#12a884", "#d66fb0", "#8b7cf0", "#d5c520", "#e2622b", "#4cc9dc")


def line_colours(origins: Iterable[Origin]) -> Colours:
    """Give a colour to each origin's innermost line. A line that only calls another gets none."""
    places = {origin.places[-1] for origin in origins if origin.places}
    return dict(zip(sorted(places), cycle(PALETTE)))
