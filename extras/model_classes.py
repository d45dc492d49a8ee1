"""Look up a model class: one of this project's by its name, or a user's as FILE.py:CLASS."""

import importlib.util
import sys
from pathlib import Path

from dab_detr import DABDETR, InputError, load, read_checkpoint
from dab_quick import Quick
from extras.anchor_detr import AnchorDETR
from extras.conditional import ConditionalDETR
from extras.deformable import Deformable
from extras.denoising import DenoisingDETR
from extras.dense import Dense
from extras.detr import DETR
from extras.masks import MaskDETR
from extras.sam import SAMDETR
from extras.smca import SMCA
from extras.timm_backbone import TimmDETR
from extras.vit import ViTDETR

DETECTORS = [DABDETR, DETR, ConditionalDETR, AnchorDETR, DenoisingDETR, SMCA, Deformable, SAMDETR]
DETECTORS += [Quick, ViTDETR, TimmDETR, Dense, MaskDETR]
MODEL_CLASSES = {model_class.__name__: model_class for model_class in DETECTORS}


def import_model_class(spec: str) -> type[DABDETR]:
    """This executes the file, so `spec` must come from the command line, never a checkpoint."""
    file_name, _, class_name = spec.rpartition(":")
    path = Path(file_name).resolve()
    module_spec = importlib.util.spec_from_file_location(f"variant_{path.stem}", path)
    if not path.is_file() or not module_spec or not module_spec.loader:
        raise InputError(f"Expected FILE.py:CLASS with an existing Python file, got {spec}.")

    module = importlib.util.module_from_spec(module_spec)
    sys.modules[module_spec.name] = module  # dataclasses look up their module there
    sys.path.append(str(path.parent))  # so that it can import from its own directory
    module_spec.loader.exec_module(module)
    model_class = getattr(module, class_name, None)
    if not (isinstance(model_class, type) and issubclass(model_class, DABDETR)):
        raise InputError(f"{file_name} has no subclass of DABDETR named {class_name}.")
    return model_class


def load_model(source: str, specs: list[str]) -> DABDETR:
    """Load `source` as the class that saved it, which must be in `specs` or MODEL_CLASSES."""
    user_classes = [import_model_class(spec) for spec in specs]
    classes = MODEL_CLASSES | {model_class.__name__: model_class for model_class in user_classes}
    checkpoint = read_checkpoint(source, user_classes[0] if user_classes else DABDETR)
    if name := checkpoint.class_name:
        if name not in classes:
            raise InputError(f"{source} has the model class {name}. Pass --model FILE.py:{name}.")
        return load(checkpoint, classes[name])

    # Format 1 and published weights do not record the class.
    if user_classes:
        return load(checkpoint, user_classes[0])
    if "query_position_embeddings.weight" in checkpoint.weights:
        return load(checkpoint, DETR)
    if "class_embedding.weight" in checkpoint.weights:
        return load(checkpoint, DenoisingDETR)
    return load(checkpoint)
