"""The accounting of a dataset's files, which is printed and saved as dataset.json."""

import os
from collections import defaultdict

from dab_tools.data.files import LABEL_SUFFIXES, SPLITS, get_image_suffix
from dab_tools.data.inventory import Inventory
from dab_tools.data.records import JsonObject, Split
from dab_tools.utils.console import format_examples, log_message


def build_report(
    inventory: Inventory, format_name: str, paths: dict[str, list[str]], loaded: dict[str, Split]
) -> JsonObject:
    """List each file once. `paths` has the images of the splits that were not `loaded`."""
    accounted = set(inventory.declarations)
    splits = {}
    for name in dict.fromkeys([*loaded, "val", "test", "train"]):
        if name in loaded:
            images = [record.path for record in loaded[name].records]
        else:
            images = [
                p for p in paths.get(name, []) if p not in accounted and p not in inventory.skipped
            ]
        files = [*images, *filter(None, map(inventory.label_files.get, images))]
        splits[name] = {
            "image_count": len(images),
            "box_count": int(loaded[name].count_boxes_by_class().sum()) if name in loaded else None,
            "files": [inventory.get_name(path) for path in files if path not in accounted],
        }
        accounted.update(files)

    reasons = dict.fromkeys(inventory.get_files(LABEL_SUFFIXES), "not used as labels")
    reasons |= dict.fromkeys(inventory.label_files.values(), "labels of a skipped image")
    reasons |= dict.fromkeys(filter(get_image_suffix, inventory.files), "images in no split")
    reasons |= inventory.skipped
    return {
        "root": inventory.root,
        "format": format_name,
        "declarations": sorted(map(inventory.get_name, inventory.declarations)),
        "splits": {name: splits[name] for name in SPLITS},
        "skipped": {inventory.get_name(p): reasons[p] for p in sorted(reasons.keys() - accounted)},
    }


def log_report(report: JsonObject, inventory: Inventory, is_detailed: bool) -> None:
    splits = report["splits"]
    source = f" ({format_examples(report['declarations'], 4)})" if report["declarations"] else ""
    counts = ", ".join(f"{split['image_count']:,} {name}" for name, split in splits.items())
    skipped_count = len(report["skipped"])
    log_message(f"{report['format']}{source}: {counts} images; {skipped_count:,} files skipped.")
    for name, split in splits.items():
        external = filter(inventory.is_external, filter(os.path.isabs, split["files"]))
        if directories := sorted(set(map(os.path.dirname, external))):
            log_message(f"  {name} is outside the dataset: {format_examples(directories)}")

    names_by_reason = defaultdict(list)
    for name, reason in report["skipped"].items() if is_detailed else ():
        names_by_reason[reason].append(name)
    for reason, names in names_by_reason.items():
        log_message(f"  skipped {len(names):,} ({reason}): {format_examples(names)}")
