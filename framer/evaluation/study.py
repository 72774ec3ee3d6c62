"""Writes a user study, as in Figure 5 of the Framer paper: a static page that shows several runs blind.

The page knows each video only by an opaque ID. The key that maps the IDs to runs is stored outside its directory.
"""

from pathlib import Path

import numpy as np

from framer.evaluation.clip_cache import save_frames
from framer.evaluation.report import read_asset, render_page
from framer.evaluation.run import BenchmarkRun
from framer.evaluation.summary import Report
from framer.evaluation.tally import KEY_FILE_NAME, KEY_VERSION
from framer.media.discovery import list_images
from framer.media.resizing import downscale_to_fit
from framer.utils.errors import FramerError
from framer.utils.files import read_json, write_atomically, write_json
from framer.utils.fingerprints import compute_fingerprint
from framer.utils.outputs import OutputType

MAX_CLIP_COUNT = 100  # as in the paper
MAX_FRAME_SIZE = (1280, 1280)
PAGE_DIRECTORY_NAME = "page"
STUDY_OUTPUT = OutputType("a user study", (PAGE_DIRECTORY_NAME, KEY_FILE_NAME))


def write_study(directory: Path, runs: dict[str, BenchmarkRun], reports: dict[str, Report], overwrite: bool) -> None:
    """Write `page/` and `key.json` for a random sample of the clips. `runs` and `reports` are keyed by label."""
    name_sets = [{clip["name"] for clip in report["clips"]} for report in reports.values()]
    common_names = sorted(set.intersection(*name_sets))
    clip_names = set(np.random.default_rng(0).permutation(common_names)[:MAX_CLIP_COUNT].tolist())
    videos = {}  # video ID -> clip name and run label
    trials = []
    with write_atomically(directory / PAGE_DIRECTORY_NAME) as page_directory:
        for clip in next(iter(runs.values())).dataset:
            if clip.name not in clip_names:
                continue
            ground_truth = clip.load_frames()
            frames_by_label = {label: run.load_output(clip, ground_truth).frames for label, run in runs.items()}
            trial_digest = compute_fingerprint([clip.name, frames_by_label])
            # The leading letter stops a spreadsheet from reading an ID as a number.
            labels_by_id = {f"v{compute_fingerprint([trial_digest, label])}": label for label in runs}
            trials.append(sorted(labels_by_id))
            for video_id in trials[-1]:
                label = labels_by_id[video_id]
                videos[video_id] = {"clip": clip.name, "run": label}
                frames = np.stack([downscale_to_fit(frame, MAX_FRAME_SIZE) for frame in frames_by_label[label]])
                save_frames(page_directory / "videos" / video_id, frames)

        key = {"version": KEY_VERSION, "runs": list(runs), "videos": videos}
        key_path = directory / KEY_FILE_NAME
        if not overwrite and key_path.exists() and read_json(key_path) != key:
            raise FramerError(
                f"{directory} contains a study of other frames, and its votes cannot be tallied without it: "
                "choose another directory, or pass --overwrite"
            )
        frame_names = [path.name for path in list_images(page_directory / "videos" / trials[0][0])]
        study_data = {"id": compute_fingerprint(trials), "frameNames": frame_names, "trials": trials}
        context = {"study_data": study_data, "script": read_asset("study.js")}
        render_page("study.html", page_directory / "index.html", context)
    write_json(key_path, key, indent=1)
