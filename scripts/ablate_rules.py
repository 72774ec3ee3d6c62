"""Ablate each component of `flow` on DAVIS's moving subjects: python scripts/ablate_rules.py DAVIS [--model M]"""

from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

from framer.cli.arguments import CommandParser
from framer.cli.model_options import add_model_options, build_model_spec
from framer.evaluation.subjects import score_subjects
from framer.flow.classical.consistency import DirectedPair, FlowEstimate


def skip_occlusion_handling(
    pair: DirectedPair, flow: np.ndarray, confidence: np.ndarray, constraint_mask: np.ndarray, **_: np.ndarray
) -> FlowEstimate:
    """A replacement for `fill_occluded_flow` that keeps the flow and marks no pixel as occluded."""
    occlusion_mask = np.zeros(confidence.shape, bool)
    return FlowEstimate(flow, pair.camera_candidate.flow, confidence, occlusion_mask, constraint_mask)


# For each component: the `unittest.mock.patch` target, and the replacement that disables it.
ABLATIONS: dict[str, tuple[str, Any]] = {
    "feature matches": ("framer.flow.classical.estimation._match_keypoints", lambda *_: np.empty((0, 2, 2))),
    "exposure compensation": (
        "framer.flow.classical.estimation._compensate_exposure",
        lambda start, end, _: (start, end),
    ),
    "repetitive pattern penalty": ("framer.flow.classical.fusion.REPETITION_PENALTY", 0),
    "occlusion handling": ("framer.flow.classical.estimation.fill_occluded_flow", skip_occlusion_handling),
    "small objects": ("framer.flow.classical.estimation.match_small_objects", lambda estimates, _: estimates),
    "fast object": ("framer.flow.motion.fast_object.MIN_ERROR_GAIN", 1),
    "subpixel refinement": ("framer.flow.motion.estimation.refine_subpixel", lambda flow, _: flow),
    "Catmull-Rom trajectories": ("framer.flow.motion.pair.KeyframePair.fit_splines", lambda pair, *_: pair),
    "blend selection": ("framer.flow.blend_selection._compute_initial_weight", lambda error, *_: 0 * error),
    "detail and grain restoration": ("framer.flow.synthesis.restore_texture", lambda *_: None),
}


def main() -> None:
    parser = CommandParser(description=__doc__)
    parser.add_argument("root", type=Path, metavar="DAVIS")
    add_model_options(parser)
    parser.set_defaults(model="flow")
    args = parser.parse_args()
    model = build_model_spec(args).load()

    def compute_scores() -> np.ndarray:
        return np.ravel(list(score_subjects(args.root, model).values()))

    baseline_scores = compute_scores()
    print("| without | video DISTS | video PSNR | pair DISTS | pair PSNR |")
    print("| --- " * 5 + "|")
    print("| nothing | {:.4f} | {:.2f} | {:.4f} | {:.2f} |".format(*baseline_scores), flush=True)
    for component, (target, replacement) in ABLATIONS.items():
        with patch(target, replacement):
            score_changes = compute_scores() - baseline_scores
        print("| {} | {:+.4f} | {:+.2f} | {:+.4f} | {:+.2f} |".format(component, *score_changes), flush=True)


if __name__ == "__main__":
    main()
