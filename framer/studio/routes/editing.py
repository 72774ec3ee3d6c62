"""Routes that support editing. Each request contains the state that it refers to, which need not be saved yet."""

from typing import Annotated, Any, Self

import numpy as np
from fastapi import APIRouter, Response
from pydantic import Base64Bytes, BaseModel, Field, model_validator

from framer.control.controls import parse_clicks
from framer.control.drags import format_json
from framer.control.trajectories import MAX_COORDINATE
from framer.studio import previews
from framer.studio.drags_import import import_drags_file
from framer.studio.gap_confidence import rank_gaps
from framer.studio.images import FINE_PREVIEW_SIZE, get_image_reference
from framer.studio.model_catalog import FINE_PREVIEW_MODEL, QUICK_PREVIEW_MODEL
from framer.studio.progress import Progress
from framer.studio.projects import Project
from framer.studio.region_masks import SelectionMode, update_mask
from framer.studio.routes.common import ContextDependency, ProjectDependency, parse_body, stream_task
from framer.studio.state import State
from framer.studio.suggestions import PairCorrespondence, get_correspondence
from framer.studio.time_map import TimeMap
from framer.studio.video_index import analyze_video

Coordinate = Annotated[float, Field(ge=-MAX_COORDINATE, le=MAX_COORDINATE)]

router = APIRouter(prefix="/projects/{project_id}")


class PairRequest(BaseModel):
    """`pair_index` is the index of the first keyframe or video frame of the pair that is being edited."""

    state: State
    pair_index: int = Field(0, ge=0)

    @model_validator(mode="after")
    def _check_has_media(self) -> Self:
        self.state.check_has_media()
        return self


class PointRequest(PairRequest):
    point: Any

    def parse_point(self) -> np.ndarray:
        """Return `point` as [x, y], after checking that it lies inside the image."""
        return parse_clicks([self.point], "point", self.state.size)[0]


class MatchRequest(PointRequest):
    """`drawn_end` is where the user ended the stroke that starts at `point`, if it is finished."""

    drawn_end: tuple[Coordinate, Coordinate] | None = None


class SelectionRequest(PointRequest):
    mode: SelectionMode = "new"
    mask: str | None = None


class IntervalPreviewRequest(PairRequest):
    subdivision_count: int = Field(ge=2, le=32)


class DragsImportRequest(PairRequest):
    content: Base64Bytes


PairBody = Annotated[PairRequest, parse_body(PairRequest)]
MatchBody = Annotated[MatchRequest, parse_body(MatchRequest)]
SelectionBody = Annotated[SelectionRequest, parse_body(SelectionRequest)]
IntervalPreviewBody = Annotated[IntervalPreviewRequest, parse_body(IntervalPreviewRequest)]
DragsImportBody = Annotated[DragsImportRequest, parse_body(DragsImportRequest)]


@router.post("/preview/quick")
def stream_quick_preview(context: ContextDependency, project: ProjectDependency, body: PairBody) -> Response:
    def render_preview(progress: Progress) -> list[str]:
        model = context.catalog.load_model(QUICK_PREVIEW_MODEL, {})
        return previews.render_quick_preview(model, project, body.state, body.pair_index, progress)

    return stream_task(context, render_preview)


@router.post("/preview/fine")
def stream_fine_preview(
    context: ContextDependency, project: ProjectDependency, body: PairBody, display_size: int = FINE_PREVIEW_SIZE[0]
) -> Response:
    def render_preview(progress: Progress) -> list[str]:
        settings = body.state.settings
        options = settings.options if settings.model == FINE_PREVIEW_MODEL else {}
        model = context.catalog.load_model(FINE_PREVIEW_MODEL, options)
        return previews.render_fine_preview(model, project, body.state, body.pair_index, display_size, progress)

    return stream_task(context, render_preview)


@router.post("/preview/gap")
def stream_interval_preview(
    context: ContextDependency, project: ProjectDependency, body: IntervalPreviewBody
) -> Response:
    def render_preview(progress: Progress) -> list[str]:
        model = context.catalog.load_model(QUICK_PREVIEW_MODEL, {})
        return previews.render_interval_preview(
            model, project, body.state, body.pair_index, body.subdivision_count, progress
        )

    return stream_task(context, render_preview)


@router.post("/footage")
def stream_video_index(context: ContextDependency, project: ProjectDependency, body: PairBody) -> Response:
    return stream_task(context, lambda progress: analyze_video(project, body.state, progress))


@router.post("/confidence")
def stream_gap_ranking(context: ContextDependency, project: ProjectDependency, body: PairBody) -> Response:
    return stream_task(context, lambda progress: rank_gaps(project, body.state, progress))


@router.post("/time-map")
def get_time_map(project: ProjectDependency, body: PairBody) -> dict[str, Any]:
    time_map = TimeMap(project, body.state)
    return {"duration": time_map.compute_duration(), "unused_gaps": time_map.list_unused_gaps()}


@router.post("/match")
def stream_point_match(context: ContextDependency, project: ProjectDependency, body: MatchBody) -> Response:
    def match_point(_: Progress) -> list[float] | None:
        point = body.parse_point()
        drawn_end = None if body.drawn_end is None else np.array(body.drawn_end)
        match = _get_pair_correspondence(project, body, context.catalog.device).match_point(point, drawn_end)
        return None if match is None else match.round(1).tolist()

    return stream_task(context, match_point)


@router.post("/suggestions")
def stream_suggestions(context: ContextDependency, project: ProjectDependency, body: PairBody) -> Response:
    def suggest_trajectories(_: Progress) -> list[Any]:
        correspondence = _get_pair_correspondence(project, body, context.catalog.device)
        return correspondence.suggest_trajectories().round(1).tolist()

    return stream_task(context, suggest_trajectories)


@router.post("/selection")
def stream_region_mask(context: ContextDependency, project: ProjectDependency, body: SelectionBody) -> Response:
    point = body.parse_point()
    image = get_image_reference(project, body.state, body.pair_index)

    def compute_mask(_: Progress) -> str:
        return update_mask(image, body.state.size, point, body.mode, body.mask, context.catalog.device)

    return stream_task(context, compute_mask)


@router.post("/drags/open")
def import_drags(context: ContextDependency, project: ProjectDependency, body: DragsImportBody) -> Response:
    return stream_task(context, lambda _: import_drags_file(project, body.state, body.content).model_dump())


@router.post("/drags/save")
def export_drags(_: ProjectDependency, body: PairBody) -> str:
    return format_json(body.state.to_drags_document())


def _get_pair_correspondence(project: Project, body: PairRequest, device: str | None) -> PairCorrespondence:
    start = get_image_reference(project, body.state, body.pair_index)
    end = get_image_reference(project, body.state, body.pair_index + 1)
    return get_correspondence(start, end, body.state.size, device)
