"""Dataset directory -> records -> batches. docs/datasets.md states the reader's four rules.

dataset.py       the steps of reading, from top to bottom: start here
inventory.py     every file in the directory, image lookup, and the skipped files
formats/         COCO, YOLO and VOC readers, which return each split as a RawSplit (raw.py)
annotations.py   RawSplit -> Records (records.py), validated by checks.py
splits.py        split assignment, the automatic validation split, and disjointness
report.py        what happened to each file
batches.py       Records -> augmented, padded batches
"""

from dab_tools.data.dataset import read_dataset

__all__ = ["read_dataset"]
