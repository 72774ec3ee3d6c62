"""Dense optical flow from OpenCV. A flow is float32 [H, W, 2] of (dx, dy) in pixels."""

import cv2
import numpy as np

GRADIENT_DESCENT_ITERATIONS = 16
REFINEMENT_SMOOTHNESS_WEIGHT = 100  # high, so that the refinement does not fit noise
REFINEMENT_ITERATIONS = 10


def estimate_dense_flow(source: np.ndarray, target: np.ndarray, initial_flow: np.ndarray) -> np.ndarray:
    """Estimate the flow between uint8 grayscale images by Dense Inverse Search (DIS).

    `initial_flow` is tried as a candidate at every pyramid level, and is not modified.
    """
    estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    estimator.setGradientDescentIterations(GRADIENT_DESCENT_ITERATIONS)
    return estimator.calc(source, target, initial_flow.copy())


def refine_flow(source: np.ndarray, target: np.ndarray, flow: np.ndarray) -> np.ndarray:
    """Refine a nearly correct `flow` between uint8 grayscale images to subpixel accuracy, by variational refinement."""
    refinement = cv2.VariationalRefinement.create()
    refinement.setAlpha(REFINEMENT_SMOOTHNESS_WEIGHT)
    refinement.setFixedPointIterations(REFINEMENT_ITERATIONS)
    return refinement.calc(source, target, flow.copy())
