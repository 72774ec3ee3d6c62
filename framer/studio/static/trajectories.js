// Trajectory edits, shared by the pointer and the keyboard.
//
// A trajectory (a "path" on the page) is a list of [x, y] control points in image pixels. A pin has one point.

import { requestStream } from "./api.js";
import { appendTrajectory, removeTrajectory } from "./controls.js";
import {
  addVectors,
  clamp,
  getMidpointBefore,
  resampleStroke,
  roundPoint,
  snapStrokeEnd,
  subtractVectors,
} from "./curves.js";
import { waitForDragEnd } from "./drag.js";
import {
  commitEdit,
  createPairLocator,
  createPairRequest,
  getCurrentStep,
  getImageSize,
  getOrCreateSegment,
  getPairKey,
  getProjectRoute,
  getSegment,
  getSelectedTrajectory,
  project,
  trackPendingEdit,
  updateView,
  view,
} from "./store.js";
import { pluralize } from "./text.js";
import { runWithProgress, showToast } from "./toasts.js";
import { isDeepEqual } from "./values.js";
import { getScreenPixelSize, renderViewport, revealPoint, sketch } from "./viewport.js";

const CONTROL_POINT_SPACING = 45; // CSS pixels
const OUTSIDE_MARGIN = 0.25; // how far outside the image a control point may lie, as a fraction of its size

export function clampToImage(point) {
  const size = getImageSize();
  return roundPoint(point.map((value, axis) => clamp(value, 0, size[axis] - 1)));
}

function clampToMargin(point) {
  const size = getImageSize();
  const min = size.map((length) => -OUTSIDE_MARGIN * length);
  const max = size.map((length) => (1 + OUTSIDE_MARGIN) * length);
  return roundPoint(point.map((value, axis) => clamp(value, min[axis], max[axis])));
}

/** A trajectory must start inside the image, but may leave it. */
const clampControlPoint = (point, index) => (index === 0 ? clampToImage(point) : clampToMargin(point));

export function setControlPoint(trajectory, index, point) {
  trajectory[index] = clampControlPoint(point, index);
}

/** Set `trajectory` to `originalPoints` plus `offset`, limited so that it still starts inside the image. */
export function translateTrajectory(trajectory, offset, originalPoints = structuredClone(trajectory)) {
  const newStart = clampToImage(addVectors(originalPoints[0], offset));
  const allowedOffset = subtractVectors(newStart, originalPoints[0]);
  for (const [index, point] of originalPoints.entries()) {
    trajectory[index] = roundPoint(addVectors(point, allowedOffset));
  }
}

/** The example's own trajectory would conflict with the user's on the same object. Returns whether it was present. */
function removeExampleTrajectory(pairIndex) {
  const segment = getOrCreateSegment(pairIndex);
  const index = segment.tracks.findIndex((trajectory) => isDeepEqual(trajectory, project.sample));
  if (index >= 0) removeTrajectory(segment, index);
  return index >= 0;
}

/** Add and select a trajectory. Returns a message for the user, or "". */
function commitTrajectory(points, label) {
  const trajectory = points.map(clampControlPoint);
  const replacedExample = points.length > 1 && removeExampleTrajectory(view.pairIndex);
  discardSketch();
  const segment = getOrCreateSegment();
  appendTrajectory(segment, trajectory);
  commitEdit(label, { trajectoryIndex: segment.tracks.length - 1, pointIndex: null });
  return replacedExample ? "Yours replaces the example's own path." : "";
}

export function addTrajectory(points) {
  showToast(commitTrajectory(points, points.length > 1 ? "drawing a path" : "pinning a point"));
}

/** Resolves to the point of the end image that corresponds to `point`. Null if none fits better than `drawnEnd`. */
async function requestMatch(point, drawnEnd) {
  if (!view.snap) return null;
  const request = { ...createPairRequest(), point: clampToImage(point), drawn_end: drawnEnd };
  return requestStream(getProjectRoute("match"), request).catch(() => null);
}

/** Start an unfinished trajectory at `point`, and request that point's match. */
export function startSketch(point) {
  const pendingMatch = requestMatch(point);
  Object.assign(sketch, {
    stroke: [point],
    match: null,
    pendingMatch,
    pairKey: getPairKey(),
    stepId: getCurrentStep().id,
  });
  pendingMatch.then((match) => {
    if (sketch.pendingMatch !== pendingMatch) return;
    sketch.match = match;
    renderViewport();
  });
}

export function discardSketch() {
  Object.assign(sketch, { stroke: null, awaitsEndPoint: false, match: null, pendingMatch: null });
}

/** Discard a first click if the pair, the history or the selection changes before the second. */
export function discardStaleSketch() {
  if (!sketch.awaitsEndPoint) return;
  const isStale =
    sketch.pairKey !== getPairKey() || sketch.stepId !== getCurrentStep().id || view.trajectoryIndex !== null;
  if (isStale) discardSketch();
}

/** A click with the Draw tool ends the pending sketch if `canEnd`, or else starts a new one if `canStart`. */
export function handleDrawClick(point, { canStart, canEnd }) {
  if (sketch.awaitsEndPoint && canEnd) {
    addTrajectory([sketch.stroke[0], point]);
    return;
  }
  discardSketch();
  if (canStart) startSketch(point);
  sketch.awaitsEndPoint = canStart;
  updateView({ trajectoryIndex: null });
}

/** Returns false if the pair or the trajectory no longer exists. */
function replaceTrajectory(pairIndex, oldTrajectory, newTrajectory, label, commitOptions) {
  const tracks = pairIndex === null ? [] : getSegment(pairIndex).tracks;
  const index = tracks.findIndex((trajectory) => isDeepEqual(trajectory, oldTrajectory));
  if (index < 0) return false;
  tracks[index] = structuredClone(newTrajectory);
  commitEdit(label, {}, commitOptions);
  return true;
}

/** Move the end of the trajectory that has just been drawn along `stroke` to the match of its start. */
async function snapLastTrajectory(stroke, spacing, message) {
  const locatePair = createPairLocator();
  const drawn = structuredClone(getSegment().tracks.at(-1));
  const drawStepId = getCurrentStep().id;
  const match = await requestMatch(drawn[0], drawn.at(-1));
  if (!match) return;
  await waitForDragEnd();
  const snapped = resampleStroke(snapStrokeEnd(stroke, match), spacing).map(clampControlPoint).with(0, drawn[0]);
  const amend = getCurrentStep().id === drawStepId;
  const label = amend ? "drawing a path" : "ending a path on its match";
  if (!replaceTrajectory(locatePair(), drawn, snapped, label, { amend })) return;
  const actions = { "Keep my end": () => replaceTrajectory(locatePair(), snapped, drawn, "keeping a path's own end") };
  showToast(`The path ends where that thing is in the end image. ${message}`, { actions });
}

/** Commit a freehand `stroke` at once. With `snap`, move its end to the match of its start when that arrives. */
export function finishStroke(stroke, { snap }) {
  const spacing = CONTROL_POINT_SPACING * getScreenPixelSize();
  const message = commitTrajectory(resampleStroke(stroke, spacing), "drawing a path");
  showToast(message);
  if (snap) trackPendingEdit(snapLastTrajectory(stroke, spacing, message));
}

/** Delete the selected control point, or the whole trajectory if none is selected or fewer than two would remain. */
export function deleteSelection() {
  if (view.trajectoryIndex === null) return;
  const trajectory = getSelectedTrajectory();
  if (view.pointIndex === null || trajectory.length <= 2) {
    removeTrajectory(getSegment(), view.trajectoryIndex);
    commitEdit(`deleting a ${trajectory.length > 1 ? "path" : "pin"}`, { trajectoryIndex: null });
    return;
  }
  trajectory.splice(view.pointIndex, 1);
  trajectory[0] = clampToImage(trajectory[0]);
  commitEdit("deleting a point", { pointIndex: Math.max(0, view.pointIndex - 1) });
}

export function nudgeSelection(offset) {
  const trajectory = getSelectedTrajectory();
  if (view.pointIndex === null) translateTrajectory(trajectory, offset);
  else setControlPoint(trajectory, view.pointIndex, addVectors(trajectory[view.pointIndex], offset));
  commitEdit(`moving a ${view.pointIndex === null ? "path" : "point"}`, {}, { coalesce: true });
  revealPoint(trajectory[view.pointIndex ?? 0]);
}

/** Insert a control point after the selected one, or else in the middle of the selected trajectory. */
export function insertControlPoint() {
  const trajectory = getSelectedTrajectory();
  if (!trajectory || trajectory.length < 2) return;
  const requestedIndex = view.pointIndex === null ? Math.floor(trajectory.length / 2) : view.pointIndex + 1;
  const pointIndex = Math.min(trajectory.length - 1, requestedIndex);
  trajectory.splice(pointIndex, 0, roundPoint(getMidpointBefore(trajectory, pointIndex)));
  commitEdit("adding a point", { pointIndex });
}

/** The Autopilot button. The result goes to the pair that was open when it was pressed. */
export async function suggestTrajectories() {
  const locatePair = createPairLocator();
  const suggestions = await runWithProgress("Autopilot is looking for what moves", (options) =>
    requestStream(getProjectRoute("suggestions"), createPairRequest(), options),
  );
  await waitForDragEnd();
  const pairIndex = locatePair();
  if (pairIndex === null) return;
  if (!suggestions.length) {
    showToast("Autopilot found nothing that moves.");
    return;
  }

  removeExampleTrajectory(pairIndex);
  const segment = getOrCreateSegment(pairIndex);
  const newTrajectories = suggestions.filter(
    ([start]) => !segment.tracks.some((existing) => isDeepEqual(existing[0], start)),
  );
  for (const trajectory of newTrajectories) appendTrajectory(segment, trajectory);
  const isCurrentPair = pairIndex === view.pairIndex;
  commitEdit("autopilot's paths", isCurrentPair ? { tool: "draw", trajectoryIndex: null } : {});

  const summary = `Autopilot added ${pluralize(newTrajectories.length, "path")}`;
  if (isCurrentPair) {
    showToast(`${summary}.`);
  } else {
    const showPair = () => updateView({ pairIndex, isEditingInterval: project.video !== null });
    showToast(`${summary} to the pair that you asked about.`, { actions: { Show: showPair } });
  }
}
