"""Runs the Python examples in the documentation, and checks its relative links."""

import re
from pathlib import Path
from urllib.parse import unquote

import pytest
import torch
from PIL import Image

import framer
from framer.interpolators.model_spec import ModelSpec
from tests.retiming.videos import make_panning_frames, write_video

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]}
CODE_BLOCKS = {
    name: blocks
    for name, path in PAGES.items()
    if (blocks := re.findall(r"```python\n(.*?)```", path.read_text(encoding="utf-8"), re.DOTALL))
}


def read_prose(path):
    """Return a Markdown file without its fenced code blocks."""
    return re.sub(r"```.*?```", "", path.read_text(encoding="utf-8"), flags=re.DOTALL)


def list_anchors(path):
    """Return the anchors that GitHub generates for the headings of a Markdown file."""
    headings = re.findall(r"^#+ (.+)$", read_prose(path), re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", CODE_BLOCKS)
def test_python_examples_run_in_order(page, tmp_path, monkeypatch):
    """The examples run on small images, with the tiny model in place of the released one."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").mkdir()
    size = (512, 320) if page == "README.md" else (96, 64)  # The README's trajectory must lie inside the image.
    for name, frame in zip(("start", "end"), make_panning_frames([0, 8], size), strict=True):
        Image.fromarray(frame).save(f"examples/{name}.jpg")
    write_video(tmp_path / "clip.mp4", make_panning_frames([0, 4]))
    from_checkpoint = framer.FramerPipeline.from_checkpoint
    monkeypatch.setattr(
        framer.FramerPipeline, "from_checkpoint", lambda *_, **__: from_checkpoint("tiny", None, torch.float32)
    )
    monkeypatch.setattr(ModelSpec, "name", property(lambda self: "flow" if self.model == "auto" else self.model))
    monkeypatch.setattr("framer.perception.matching.registry._load_dino_matcher", lambda *_, **__: None)  # no download

    namespace = {}
    for block in CODE_BLOCKS[page]:
        exec(block, namespace)
    if "frames" in namespace:
        assert len(namespace["frames"]) == 14
    else:
        assert namespace.keys() > {"__builtins__"}


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_resolve(page):
    broken_links = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", read_prose(PAGES[page])):
        relative_path, _, anchor = unquote(link).partition("#")
        target = PAGES[page].parent / relative_path if relative_path else PAGES[page]
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append(link)
    assert not broken_links
