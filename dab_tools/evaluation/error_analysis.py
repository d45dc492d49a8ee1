"""Classify each detection as a true positive, a duplicate, a wrong class or a false positive.

Unlike AP, this counts each query once, with its top class. Matching is greedy by score, so an
outcome does not depend on the score threshold, and one pass serves all thresholds.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dab_tools.evaluation.matching import (
    NO_LABEL,
    Predictions,
    Targets,
    find_candidates,
    get_image_indices,
    match_greedily,
    sort_candidates,
)

OUTCOME_KEYS = ("right", "duplicate", "wrong_class", "false", "missed")  # in log.jsonl
TRUE_POSITIVE, DUPLICATE, WRONG_CLASS, BACKGROUND, FALSE_NEGATIVE = range(len(OUTCOME_KEYS))
IGNORED = len(OUTCOME_KEYS)  # a detection on a crowd or a `difficult` box of its class
SCORE_THRESHOLDS = np.arange(1, 100) / 100  # searched for the best F1


class MatchResult(NamedTuple):
    """The outcomes of the detections of all images. Each field is (K,)."""

    image_indices: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    outcomes: np.ndarray
    target_indices: np.ndarray  # defined for TRUE_POSITIVE and WRONG_CLASS

    def select(self, index: np.ndarray) -> "MatchResult":
        return MatchResult(*(values[index] for values in self))


def match_detections(predictions: Sequence[Predictions], targets: Targets) -> MatchResult:
    scores = np.concatenate([prediction.scores for prediction in predictions])
    labels = np.concatenate([prediction.labels for prediction in predictions])
    image_indices = get_image_indices([prediction.labels for prediction in predictions])
    candidates = sort_candidates(find_candidates(predictions), targets.is_crowd)
    outcomes = np.full(len(labels), BACKGROUND)
    target_indices = np.zeros_like(outcomes)

    # Each assignment to `outcomes` overrides the previous ones.
    on_object = candidates.select(~targets.is_crowd[candidates.target_indices])
    overlapping, highest_iou = np.unique(on_object.detection_indices, return_index=True)
    outcomes[overlapping] = WRONG_CLASS
    target_indices[overlapping] = on_object.target_indices[highest_iou]

    same_class = labels[candidates.detection_indices] == targets.labels[candidates.target_indices]
    outcomes[candidates.detection_indices[same_class]] = DUPLICATE

    matched, matched_targets = match_greedily(candidates.select(same_class), targets.is_crowd)
    outcomes[matched] = np.where(targets.is_crowd[matched_targets], IGNORED, TRUE_POSITIVE)
    target_indices[matched] = matched_targets
    return MatchResult(image_indices, scores, labels, outcomes, target_indices)


def find_false_negatives(matches: MatchResult, targets: Targets) -> np.ndarray:
    """Return (N,), True for each non-crowd target without a true positive."""
    is_false_negative = ~targets.is_crowd
    is_false_negative[matches.target_indices[matches.outcomes == TRUE_POSITIVE]] = False
    return is_false_negative


def count_outcomes(matches: MatchResult, targets: Targets, image_count: int) -> np.ndarray:
    """Return each image's count of each of OUTCOME_KEYS: (image_count, 5)."""
    counts = np.zeros((image_count, IGNORED + 1), dtype=int)
    np.add.at(counts, (matches.image_indices, matches.outcomes), 1)
    is_false_negative = find_false_negatives(matches, targets)
    np.add.at(counts[:, FALSE_NEGATIVE], targets.image_indices[is_false_negative], 1)
    return counts[:, :IGNORED]


def compute_confusion_matrix(
    matches: MatchResult, targets: Targets, class_count: int
) -> np.ndarray:
    """Return counts by ground-truth class (rows) and predicted class (columns): (C + 2, C + 2).

    The extra rows are duplicates and background. The extra columns are classes that the dataset
    lacks, and undetected targets. Each target and each detection is counted once.
    """
    duplicate_row = other_class_column = class_count
    background_row = undetected_column = class_count + 1
    is_undetected = find_false_negatives(matches, targets)

    # A false negative takes its highest-scoring wrong-class detection. The others are duplicates.
    confused = np.flatnonzero(matches.outcomes == WRONG_CLASS)
    confused = confused[is_undetected[matches.target_indices[confused]]]
    confused_targets, first = np.unique(matches.target_indices[confused], return_index=True)
    is_undetected[confused_targets] = False

    rows = np.where(matches.outcomes == BACKGROUND, background_row, duplicate_row)
    rows = np.where(matches.outcomes == TRUE_POSITIVE, matches.labels, rows)
    rows[confused[first]] = targets.labels[confused_targets]
    columns = np.where(matches.labels == NO_LABEL, other_class_column, matches.labels)

    matrix = np.zeros((class_count + 2, class_count + 2), dtype=int)
    np.add.at(matrix, (rows, columns), matches.outcomes != IGNORED)
    np.add.at(matrix[:, undetected_column], targets.labels[is_undetected], 1)
    return matrix


class ThresholdSweep(NamedTuple):
    """Metrics over all classes, in percent, at each of SCORE_THRESHOLDS."""

    precision: np.ndarray  # NaN where no detection reaches the threshold
    recall: np.ndarray
    f1: np.ndarray

    @property
    def best_threshold(self) -> float:
        """The median of the thresholds that have the best F1."""
        best = SCORE_THRESHOLDS[self.f1 == self.f1.max()]
        return float(best[len(best) // 2])


def sweep_thresholds(matches: MatchResult, targets: Targets) -> ThresholdSweep:
    def count_above_thresholds(scores: np.ndarray) -> np.ndarray:
        return len(scores) - np.sort(scores).searchsorted(SCORE_THRESHOLDS.astype(scores.dtype))

    true_positive_counts = count_above_thresholds(matches.scores[matches.outcomes == TRUE_POSITIVE])
    detection_counts = count_above_thresholds(matches.scores[matches.outcomes != IGNORED])
    target_count = max(np.count_nonzero(~targets.is_crowd), 1)
    precision = true_positive_counts / np.where(detection_counts, detection_counts, np.nan)
    f1 = 2 * true_positive_counts / (detection_counts + target_count)
    return ThresholdSweep(100 * precision, 100 * true_positive_counts / target_count, 100 * f1)
