"""Pascal VOC XML: each <object> has a class name and a <bndbox> with corners in pixels."""

import math
import re
from contextlib import suppress
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from dab_detr import InputError, wrap_errors
from dab_tools.data.files import read_bytes, read_bytes_without_nulls, read_text
from dab_tools.data.inventory import Inventory
from dab_tools.data.raw import (
    HAS_ANGLE,
    AnnotationError,
    RawAnnotation,
    RawImage,
    RawSplit,
    normalize_class_name,
)

NAME = "Pascal VOC XML"
SUFFIX = ".xml"
SIGNATURE_SIZE = 1024
CORNER_TAGS = ("xmin", "ymin", "xmax", "ymax")
NOT_NUMBERS = "objects without numbers like 12.5 in xmin, ymin, xmax and ymax"
DECLARED_ENCODING = re.compile(rb"""<\?xml[^>]*encoding=["']([\w-]+)""")


def is_label_file(path: str) -> bool:
    return bool(re.search(rb"<annotation[\s>]", read_bytes_without_nulls(path, SIGNATURE_SIZE)))


def parse_file(path: str) -> Element:
    content = read_bytes(path)
    declared = DECLARED_ENCODING.match(content)  # expat itself supports no multibyte code page
    try:
        with wrap_errors(path, ElementTree.ParseError, ValueError, LookupError):
            source = content.decode(declared[1].decode()) if declared else content
            root = ElementTree.fromstring(source)
    except InputError:
        read_text(path)  # raises a clearer error if the cause is the encoding
        raise
    if root.tag != "annotation":
        raise InputError(f"{path} is not {NAME}: its root element is not <annotation>.")
    return root


def read_split(name: str, label_files: dict[str, str | None], inventory: Inventory) -> RawSplit:
    parsed = []
    for image_path, path in label_files.items():
        root = parse_file(path) if path else Element("annotation")
        elements = list(root.iter("object"))
        objects = []
        for number, element in enumerate(elements, start=1):
            try:
                objects.append(parse_object(element))
            except AnnotationError as error:
                example = f"{inventory.get_name(path or '')} object {number}"
                inventory.add_error(name, str(error), example)
        if not elements and list(root.iter("bndbox")):
            inventory.add_error(name, "files with a <bndbox> outside an <object>", path)
        size = parse_side(root, "width"), parse_side(root, "height")
        parsed.append((image_path, size, objects))

    class_names = sorted({class_name for *_, objects in parsed for class_name, *_ in objects})
    labels = {class_name: inventory.get_label(class_name) for class_name in class_names}
    images = []
    for path, size, objects in parsed:
        annotations = [
            RawAnnotation(*box_xywh, labels[class_name], is_difficult, is_difficult, 0, rotation)
            for class_name, box_xywh, is_difficult, rotation in objects
        ]
        images.append(RawImage(inventory.get_image_id(path), path, size, annotations))
    return RawSplit(name, images, {class_name: class_name for class_name in inventory.classes})


def parse_side(root: Element, tag: str) -> int:
    """Return 0 if the file does not specify the side, so that the image's own is used."""
    if (size := root.find("size")) is not None:
        with suppress(ValueError, OverflowError):
            return max(int(float(size.findtext(tag) or 0)), 0)
    return 0


def parse_object(element: Element) -> tuple[str, tuple[float, float, float, float], bool, float]:
    """Return the class name, xywh box, difficult flag and rotation. A <part> is not read."""
    name = normalize_class_name(element.findtext("name"))
    boxes = element.findall("bndbox")
    if not name:
        raise AnnotationError("objects without a <name>")
    if len(boxes) != 1:
        is_rotated = element.find("robndbox") is not None
        raise AnnotationError(HAS_ANGLE if is_rotated else "objects without exactly one <bndbox>")

    rotation = 0.0
    try:
        x0, y0, x1, y1 = (float(boxes[0].findtext(tag) or "") for tag in CORNER_TAGS)
        for attribute in element.iter("attribute"):  # CVAT writes the box before its rotation
            if attribute.findtext("name") == "rotation":
                rotation = float(attribute.findtext("value") or 0)
    except ValueError:
        raise AnnotationError(NOT_NUMBERS) from None
    if not math.isfinite(x0 + y0 + x1 + y1 + rotation):
        raise AnnotationError(NOT_NUMBERS)
    is_difficult = (element.findtext("difficult") or "").strip().lower() in ("1", "true")
    return name, (min(x0, x1), min(y0, y1), abs(x1 - x0), abs(y1 - y0)), is_difficult, rotation
