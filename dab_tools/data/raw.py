"""What a format reader returns: images and annotations as written, before validation."""

from typing import NamedTuple
from unicodedata import normalize

from dab_tools.data.images import ImageSize
from dab_tools.data.records import Id

UNKNOWN_SIZE = (0, 0)
HAS_ANGLE = "boxes with an angle (write the axis-aligned box or a polygon, and no angle)"


class RawAnnotation(NamedTuple):
    x: float  # of the top-left corner
    y: float
    w: float
    h: float
    label: int
    is_crowd: bool = False
    is_difficult: bool = False
    area: float = 0  # 0 if unspecified
    rotation: float = 0  # degrees about the center, as CVAT writes it
    segmentation: dict | list | None = None


class RawImage(NamedTuple):
    id: Id
    path: str
    size: ImageSize  # zeros if unspecified
    annotations: list[RawAnnotation]


class RawSplit(NamedTuple):
    name: str  # for messages
    images: list[RawImage]
    category_ids: dict[str, Id]
    is_normalized: bool = False  # True if coordinates are fractions of the image size

    def has_annotations(self) -> bool:
        return any(image.annotations for image in self.images)


class AnnotationError(ValueError):
    """An invalid annotation. The message follows a count, as in "3 boxes with an angle"."""


def normalize_class_name(name: object) -> str:
    text = "" if name is None else normalize("NFC", str(name))
    return text.replace("\N{NO-BREAK SPACE}", " ").strip()


def compute_bounding_box(points: list[float]) -> tuple[float, float, float, float]:
    """Convert x, y, x, y, ... to left, top, width and height."""
    xs = points[0::2]
    ys = points[1::2]
    return min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)
