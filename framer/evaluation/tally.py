"""Tallies the votes of a user study."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from framer.evaluation.markdown import escape_markdown, format_table_header, format_table_row
from framer.utils.csv_files import read_rows
from framer.utils.errors import FramerError
from framer.utils.files import read_json

KEY_FILE_NAME, KEY_VERSION = "key.json", 1
NORMAL_QUANTILE = NormalDist().inv_cdf(0.975)


class Vote(NamedTuple):
    participant: str
    clip: str
    run: str


def tally_votes(study_directory: Path, vote_paths: Sequence[Path]) -> str:
    """Return a Markdown table of each run's votes in `vote_paths`, which are CSV files or directories of them."""
    labels, videos = _read_key(study_directory / KEY_FILE_NAME)
    votes = _collect_votes(vote_paths, videos)
    participants, clips, chosen_runs = zip(*votes, strict=True)
    lines = [f"# {len(votes)} votes from {len(set(participants))} participants on {len(set(clips))} clips", ""]
    lines.append(format_table_header(["method", "votes", "preference", "95% interval"]))
    for label in labels:
        is_chosen = np.array([run == label for run in chosen_runs], float)
        low, high = compute_preference_interval(is_chosen, participants, clips)
        cells = [escape_markdown(label), int(is_chosen.sum()), f"{is_chosen.mean():.1%}", f"{low:.1%} to {high:.1%}"]
        lines.append(format_table_row(cells))
    legend = "The intervals are Wilson intervals, widened for the correlation within participants and within clips."
    return "\n".join([*lines, "", f"Chance is {1 / len(labels):.1%}. {legend}"])


def compute_preference_interval(is_chosen: np.ndarray, *clusterings: Sequence[str]) -> tuple[float, float]:
    """Return the 95% Wilson interval of the mean of `is_chosen` [N], at the effective sample size.

    Each of `clusterings` names a cluster of correlated votes for each vote. The sample size is divided by the design
    effect: the multi-way cluster-robust variance over the binomial variance.
    """
    fraction = is_chosen.mean()
    residuals = is_chosen - fraction
    design_effect = 1.0
    for clusters in clusterings:
        residual_sums = np.bincount(np.unique(clusters, return_inverse=True)[1], residuals)
        cluster_count = len(residual_sums)
        if cluster_count > 1 and residuals.any():
            cluster_variance = np.square(residual_sums).sum() * cluster_count / (cluster_count - 1)
            design_effect += max(0, cluster_variance / np.square(residuals).sum() - 1)
    scale = NORMAL_QUANTILE**2 * design_effect / len(is_chosen)
    center = (fraction + scale / 2) / (1 + scale)
    half_width = np.sqrt(scale * fraction * (1 - fraction) + scale**2 / 4) / (1 + scale)
    return max(0.0, float(center - half_width)), min(1.0, float(center + half_width))


def _read_key(path: Path) -> tuple[list[str], dict[str, tuple[str, str]]]:
    """Return the runs' labels, and the clip name and run label of each video ID."""
    if not path.is_file():
        raise FramerError(f"STUDY must be the directory of `benchmark --study`, but {path} does not exist")
    key = read_json(path)
    try:
        if key["version"] != KEY_VERSION:
            raise FramerError(f"{path} has version {key['version']}, but this release reads version {KEY_VERSION}")
        return list(key["runs"]), {name: (video["clip"], video["run"]) for name, video in key["videos"].items()}
    except (KeyError, TypeError, AttributeError) as error:
        raise FramerError(f"{path} is not the key of a user study") from error


def _collect_votes(paths: Sequence[Path], videos: dict[str, tuple[str, str]]) -> list[Vote]:
    """A participant may save several times, so a repeated vote counts once."""
    votes: dict[tuple[str, str], tuple[Vote, str]] = {}  # (participant, clip) -> the vote and its location
    for path in paths:
        for file in sorted(path.glob("[!.]*.csv", case_sensitive=False)) if path.is_dir() else [path]:
            for vote, location in _read_votes(file, videos):
                first_vote, first_location = votes.setdefault((vote.participant, vote.clip), (vote, location))
                if vote != first_vote:
                    raise FramerError(
                        f"{first_location} and {location} are different votes of participant {vote.participant} on "
                        "one clip: keep only the newer file"
                    )
    if not votes:
        raise FramerError(f"there are no votes in {', '.join(map(str, paths))}")
    return [vote for vote, _ in votes.values()]


def _read_votes(file: Path, videos: dict[str, tuple[str, str]]) -> Iterator[tuple[Vote, str]]:
    """Yield each vote and its location. The header may be repeated, as it is in concatenated files."""
    header = None
    for line_number, cells in read_rows(file):
        lowercase_cells = [cell.lower() for cell in cells]
        if {"participant", "choice"} <= set(lowercase_cells):
            header = lowercase_cells
        elif header:
            row = dict(zip(header, lowercase_cells, strict=False))
            participant, choice = row.get("participant"), row.get("choice", "")
            location = f"{file}, line {line_number}"
            if not participant:
                raise FramerError(f"{location}: the participant is missing")
            if choice not in videos:
                raise FramerError(f"{location}: the choice {choice!r} is not a video of this study")
            yield Vote(participant, *videos[choice]), location
    if header is None:
        raise FramerError(f"{file} must have the columns participant and choice, as the study's page saves them")
