"""The utilities behind train.py. None of them is needed to understand the paper.

Three functions are public, and docs/python.md documents them:

    from dab_tools import attention_maps, draw_detections, score_model
"""

__lazy_modules__ = [
    "dab_tools.evaluation.evaluator",
    "dab_tools.visualization.attention",
    "dab_tools.visualization.drawing",
]

from dab_tools.evaluation.evaluator import score_model
from dab_tools.visualization.attention import attention_maps
from dab_tools.visualization.drawing import draw_detections

__version__ = "0.4.1"
__all__ = ["attention_maps", "draw_detections", "score_model"]
