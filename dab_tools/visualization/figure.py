"""Create matplotlib figures that render any name literally and do not touch pyplot's state."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dab_detr import wrap_errors, write_atomically
from dab_tools.visualization.drawing import format_label

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DEFAULT_FONT = "DejaVu Sans"  # bundled with matplotlib
REGULAR_WEIGHT = 400
DPI = 110
STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a $ in a class name does not start TeX
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titley": 1.0,  # automatic title positioning is slow
    "axes.titlesize": "medium",
    "grid.color": "0.9",
    "legend.frameon": False,
}


@contextmanager
def open_figure(path: Path, names: Sequence[str]) -> Iterator[tuple["Figure", list[str]]]:
    """Yield a figure with constrained layout and a renderable form of `names`, then save it."""
    # Imported here, because matplotlib is slow to import. An invalid MPLBACKEND is a ValueError.
    with wrap_errors(f"Cannot import matplotlib to draw {path}", ImportError, ValueError):
        from matplotlib import style
        from matplotlib.figure import Figure

    names = [format_label(name) for name in names]
    families, missing_characters = select_fonts(set("".join(names)))
    replacements = dict.fromkeys(map(ord, missing_characters), "?")
    names = [
        f"#{index} {name.translate(replacements)}" if missing_characters & set(name) else name
        for index, name in enumerate(names)
    ]

    with style.context(["default", STYLE | {"font.family": families}]):
        figure = Figure(dpi=DPI, layout="constrained")
        yield figure, names
        with write_atomically(path) as file:
            figure.savefig(file, format="png")


def select_fonts(characters: set[str]) -> tuple[list[str], set[str]]:
    """Return the installed font families that cover `characters`, and the uncovered characters."""
    from matplotlib.font_manager import FontProperties, findfont, fontManager, get_font

    installed_families = {
        font.name
        for font in fontManager.ttflist
        if (font.weight, font.style) == (REGULAR_WEIGHT, "normal")
        and not font.name.startswith("Last Resort")  # has a placeholder for every character
    }
    families = []
    for family in [DEFAULT_FONT, *sorted(installed_families)]:
        font = get_font(findfont(FontProperties(family=[family])))
        covered = {character for character in characters if font.get_char_index(ord(character))}
        if covered or family == DEFAULT_FONT:
            families.append(family)
        characters = characters - covered
        if not characters:
            break
    return families, characters
