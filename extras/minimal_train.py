"""Train DAB-DETR on COCO with the paper's recipe (App. A). Copy this file and dab_detr.py.

    python minimal_train.py --coco /data/coco --out model.pt

The dataset directory holds train2017/, val2017/ and annotations/. Each epoch saves a checkpoint for
dab_detr.load and prints COCO's metrics. train.py adds resuming, several GPUs, and gradient
accumulation for a GPU that cannot hold a batch of 16.
"""

import argparse
import math
import random
import sys
from pathlib import Path

import torch
from PIL import Image
from pycocotools.cocoeval import COCOeval
from torch.nn.utils import clip_grad_norm_
from torch.utils.data import DataLoader
from torchvision import tv_tensors
from torchvision.datasets import CocoDetection
from torchvision.ops import box_convert, clip_boxes_to_image
from torchvision.transforms import v2

sys.path.append(str(Path(__file__).resolve().parent.parent))  # only needed to run it from extras/
from dab_detr import DABDETR, Config, collate_fn, postprocess, save

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LR = 1e-4
BACKBONE_LR = 1e-5  # lower, because the backbone is pretrained
WEIGHT_DECAY = 1e-4
MAX_GRADIENT_NORM = 0.1
LR_DROP_FRACTION = 0.8  # the learning rates are divided by 10 after 40 of the 50 epochs
LOG_INTERVAL = 100  # steps

# ---- Data: DETR's augmentation, in pixels ----

TRAIN_SHORT_SIDES = range(480, 800 + 1, 32)
EVAL_SHORT_SIDE = 800
MAX_LONG_SIDE = 1333
SHORT_SIDES_BEFORE_CROP = (400, 500, 600)
MIN_CROP_SIZE = 384
MAX_CROP_SIZE = 600

Sample = tuple[Image.Image, dict]  # an image and its target


def resize_and_crop(image: Image.Image, target: dict) -> Sample:
    image, target = v2.Resize(random.choice(SHORT_SIDES_BEFORE_CROP))(image, target)
    height = random.randint(MIN_CROP_SIZE, min(image.height, MAX_CROP_SIZE))
    width = random.randint(MIN_CROP_SIZE, min(image.width, MAX_CROP_SIZE))
    return v2.RandomCrop((height, width))(image, target)


def make_resize(short_side: int, scale: float) -> v2.Resize:
    """Keep the aspect ratio, and limit the long side. `scale` is 1 in the paper."""
    return v2.Resize(round(short_side * scale), max_size=round(MAX_LONG_SIDE * scale))


def make_train_transform(scale: float) -> v2.Transform:
    """Flip half of the images, crop half, and resize each to a random scale."""
    flip = v2.RandomHorizontalFlip(p=0.5)
    crop = v2.RandomApply([resize_and_crop], p=0.5)
    resize = v2.RandomChoice([make_resize(side, scale) for side in TRAIN_SHORT_SIDES])
    return v2.Compose([flip, crop, resize])


class CocoDataset(CocoDetection):
    """Samples for collate_fn. As in DETR, a label is the COCO category id, unchanged."""

    def __init__(self, root: Path, split: str, transform: v2.Transform) -> None:
        super().__init__(root / split, root / "annotations" / f"instances_{split}.json")
        self.sample_transform = transform

    def __getitem__(self, index: int) -> Sample:
        image, annotations = super().__getitem__(index)
        image_size = (image.height, image.width)

        # A crowd box covers many objects, so it is not a training target.
        objects = [annotation for annotation in annotations if not annotation.get("iscrowd")]
        labels = torch.tensor([obj["category_id"] for obj in objects], dtype=torch.long)
        boxes_xywh = torch.tensor([obj["bbox"] for obj in objects], dtype=torch.float).view(-1, 4)
        boxes = clip_boxes_to_image(box_convert(boxes_xywh, "xywh", "xyxy"), image_size)
        boxes = tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=image_size)
        image, target = self.sample_transform(image, {"boxes": boxes})

        # Drop the boxes with no area: invalid annotations, and objects outside the crop.
        boxes = target["boxes"]
        keep = (boxes[:, 2:] > boxes[:, :2]).all(dim=1)
        return image, {"boxes": tv_tensors.wrap(boxes[keep], like=boxes), "labels": labels[keep]}

    def get_class_names(self) -> tuple[str, ...]:
        """Return a name for each id. COCO's 80 ids go up to 90, which makes 91 classes."""
        names = {category["id"]: category["name"] for category in self.coco.cats.values()}
        return tuple(names.get(label, "N/A") for label in range(max(names) + 1))


# ---- Training and evaluation ----


def make_autocast() -> torch.autocast:
    """Use bf16 on a GPU that supports it, and otherwise fp32. Logits and boxes stay in fp32."""
    has_bf16 = DEVICE == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.autocast(DEVICE, torch.bfloat16, enabled=has_bf16)


def train_one_epoch(model: DABDETR, loader: DataLoader, optimizer: torch.optim.Optimizer) -> None:
    model.train()
    for step, (images, valid, targets) in enumerate(loader, start=1):
        # collate_fn has normalized and padded the images; `valid` is False on the padding. It has
        # also converted each box to (center x, center y, w, h) in 0..1 of its unpadded image.
        targets = [{key: value.to(DEVICE) for key, value in target.items()} for target in targets]
        with make_autocast():
            output = model(images.to(DEVICE), valid.to(DEVICE))
        losses = model.loss(output, targets)  # Hungarian matching, then focal, L1 and GIoU losses
        loss = torch.stack(list(losses.values())).sum()

        optimizer.zero_grad()
        loss.backward()
        # A run that has diverged raises here, before it can overwrite its last good checkpoint.
        clip_grad_norm_(model.parameters(), MAX_GRADIENT_NORM, error_if_nonfinite=True)
        optimizer.step()
        if step % LOG_INTERVAL == 0 or step in (1, len(loader)):
            print(f"step {step}/{len(loader)}: loss {loss.item():.2f}", flush=True)


@torch.no_grad()
def evaluate(model: DABDETR, dataset: CocoDataset, workers: int) -> float:
    """Print COCO's twelve metrics, and return the first: AP, in 0..1."""
    model.eval()
    # The default batch size is 1, so an image's detections do not depend on a batch's padding.
    loader: DataLoader = DataLoader(dataset, num_workers=workers, collate_fn=collate_fn)
    results = []
    for image_id, (images, valid, _) in zip(dataset.ids, loader):
        with make_autocast():
            output = model(images.to(DEVICE), valid.to(DEVICE))

        # The 300 best (query, class) pairs, in the original image's pixels: no threshold, no NMS.
        original = dataset.coco.imgs[image_id]
        [detections] = postprocess(output, [(original["height"], original["width"])])
        boxes_xywh = box_convert(detections["boxes"], "xyxy", "xywh").tolist()
        labels, scores = detections["labels"].tolist(), detections["scores"].tolist()
        for box, label, score in zip(boxes_xywh, labels, scores):
            results.append(dict(image_id=image_id, category_id=label, bbox=box, score=score))

    evaluator = COCOeval(dataset.coco, dataset.coco.loadRes(results), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    return evaluator.stats[0]


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--coco", type=Path, required=True, help="dataset directory")
    parser.add_argument("--out", type=Path, required=True, help="checkpoint file to write")
    parser.add_argument("--epochs", type=int, default=50)
    parser.add_argument("--batch-size", type=int, default=16, help="images per optimizer step")
    parser.add_argument("--size", type=int, default=EVAL_SHORT_SIDE, help="evaluation short side")
    parser.add_argument("--workers", type=int, default=8, help="DataLoader processes")
    args = parser.parse_args()
    if args.out.exists():
        parser.error(f"--out {args.out} already exists")

    random.seed(0)
    torch.manual_seed(0)  # the DataLoader derives its workers' seeds from this one

    scale = args.size / EVAL_SHORT_SIDE
    train_set = CocoDataset(args.coco, "train2017", make_train_transform(scale))
    val_set = CocoDataset(args.coco, "val2017", make_resize(EVAL_SHORT_SIDE, scale))
    loader: DataLoader = DataLoader(
        train_set, args.batch_size, shuffle=True, num_workers=args.workers, collate_fn=collate_fn
    )

    # Config's defaults are the paper's R50 model. load_imagenet also freezes the stem and layer1.
    config = Config(classes=train_set.get_class_names(), size=args.size)
    model = DABDETR(config).load_imagenet().to(DEVICE)

    transformer = [p for name, p in model.named_parameters() if not name.startswith("backbone.")]
    optimizer = torch.optim.AdamW(transformer, lr=LR, weight_decay=WEIGHT_DECAY, fused=True)
    optimizer.add_param_group({"params": model.backbone.parameters(), "lr": BACKBONE_LR})
    drop_epoch = math.ceil(LR_DROP_FRACTION * args.epochs)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [drop_epoch], gamma=0.1)

    for epoch in range(1, args.epochs + 1):
        train_one_epoch(model, loader, optimizer)
        scheduler.step()
        save(model, args.out)
        ap = evaluate(model, val_set, args.workers)
        print(f"epoch {epoch}/{args.epochs}: AP {100 * ap:.1f}", flush=True)


if __name__ == "__main__":
    main()
