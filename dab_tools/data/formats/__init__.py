"""The label formats. YOLO and VOC share per_image.py and declarations.py."""
