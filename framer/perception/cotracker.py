"""CoTracker3, the point tracker of the Framer paper. Its code and weights (CC BY-NC 4.0) download on first use."""

import numpy as np
import torch
from einops import rearrange

from framer.utils.download import fetch_file, lock_torch_hub
from framer.utils.errors import FramerError, format_error
from framer.utils.pickles import load_pickle

CODE_REVISION = "facebookresearch/co-tracker:82e02e8029753ad4ef13cf06be7f4fc5facdda4d"
WEIGHTS_REPOSITORY = "facebook/cotracker3"
WEIGHTS_FILENAME = "scaled_offline.pth"


class CoTracker:
    """A `PointTracker` that runs the offline CoTracker3 model on `device`."""

    def __init__(self, device: torch.device) -> None:
        try:
            state_dict = load_pickle(fetch_file(WEIGHTS_REPOSITORY, WEIGHTS_FILENAME))
            with lock_torch_hub():
                predictor = torch.hub.load(
                    CODE_REVISION, "cotracker3_offline", pretrained=False, trust_repo=True, skip_validation=True
                )
        except Exception as error:  # The two download libraries have no common exception type.
            raise FramerError(
                f"cannot download CoTracker ({format_error(error)}): check the network, or use --tracker opencv"
            ) from error
        predictor.model.load_state_dict(state_dict)
        self.predictor = predictor.to(device).eval()
        self.device = device

    @torch.no_grad()
    def __call__(self, frames: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Track `points` [N, 2] through uint8 `frames` [T, H, W, 3]. Returns tracks [T, N, 2] and visibility [T, N]."""
        video = rearrange(torch.from_numpy(frames).to(self.device), "t h w c -> 1 t c h w").float().contiguous()
        queries = torch.from_numpy(np.pad(points, ((0, 0), (1, 0)))).to(video)  # (t, x, y), with t = 0
        tracks, visibility = self.predictor(video, queries=queries[None])
        return tracks[0].cpu().numpy(), visibility[0].cpu().numpy()
