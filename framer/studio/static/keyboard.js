// Keyboard shortcuts. Every pointer gesture in the editor has a keyboard equivalent.

import { addVectors } from "./curves.js";
import { cancelDrag, isDragging } from "./drag.js";
import { togglePreviewPlayback } from "./preview.js";
import { deleteRegion, selectRegionAt } from "./regions.js";
import {
  getSelectedTrajectory,
  hasCompleteMedia,
  isEditingPair,
  redoEdit,
  undoEdit,
  updateView,
  view,
} from "./store.js";
import { closeIntervalEditor, getTimelineShortcut } from "./timeline.js";
import {
  addTrajectory,
  clampToImage,
  deleteSelection,
  discardSketch,
  handleDrawClick,
  insertControlPoint,
  nudgeSelection,
} from "./trajectories.js";
import {
  getScreenPixelSize,
  getViewportCenter,
  isRestoringFocus,
  keyboardCursor,
  moveCamera,
  panes,
  revealPoint,
  sketch,
} from "./viewport.js";

const ARROW_DIRECTIONS = { arrowleft: [-1, 0], arrowright: [1, 0], arrowup: [0, -1], arrowdown: [0, 1] };
const CURSOR_STEP = 4; // CSS pixels for each press of an arrow key
const SHIFT_MULTIPLIER = 10;
const ZOOM_FACTOR = 1.5;

export function selectTool(tool) {
  cancelDrag();
  discardSketch();
  updateView({ tool, selectionMode: "new", trajectoryIndex: null });
}

/** Delete the selected control point or path, or else the selected object. */
export function deleteSelectedItem() {
  if (view.trajectoryIndex === null && view.regionIndex !== null) deleteRegion(view.regionIndex);
  else deleteSelection();
}

/** Discard the sketch and the selection. If there is neither, leave the interval of a video. */
function handleEscapeKey() {
  const hasSelection = sketch.stroke !== null || view.trajectoryIndex !== null;
  if (view.isEditingInterval && !hasSelection) closeIntervalEditor();
  else selectTool(view.tool);
}

export function zoomIn() {
  const anchor = getSelectedTrajectory()?.[view.pointIndex ?? 0] ?? keyboardCursor.point;
  moveCamera(ZOOM_FACTOR, anchor);
}

export const zoomOut = () => moveCamera(1 / ZOOM_FACTOR);
export const zoomToFit = () => moveCamera(0); // The zoom is clamped to its minimum.
export const toggleOnionSkin = () => updateView({ onionSkin: !view.onionSkin });

function moveCursor(offset) {
  const origin = keyboardCursor.point ?? getViewportCenter();
  keyboardCursor.point = clampToImage(addVectors(origin, offset, CURSOR_STEP * getScreenPixelSize()));
  revealPoint(keyboardCursor.point);
  updateView();
}

function moveCursorToMatch() {
  if (!sketch.match) return;
  keyboardCursor.point = clampToImage(sketch.match);
  moveCursor([0, 0]);
}

function handleEnterKey(event) {
  const hasSelection = view.trajectoryIndex !== null;
  if (hasSelection && view.tool === "draw") {
    insertControlPoint();
  } else if (hasSelection || !keyboardCursor.point) {
    // The cursor is hidden, so this press only shows it.
    updateView({ trajectoryIndex: null });
    moveCursor([0, 0]);
  } else if (view.tool === "pin") {
    addTrajectory([keyboardCursor.point]);
  } else if (view.tool === "select") {
    selectRegionAt(keyboardCursor.point, event, 0);
  } else {
    handleDrawClick(keyboardCursor.point, { canStart: true, canEnd: true });
  }
}

function selectToolAndFocus(tool) {
  selectTool(tool);
  panes[0].focus({ preventScroll: true });
}

const EDITOR_SHORTCUTS = {
  d: () => selectToolAndFocus("draw"),
  p: () => selectToolAndFocus("pin"),
  s: () => selectToolAndFocus("select"),
  b: insertControlPoint,
  m: moveCursorToMatch,
  o: toggleOnionSkin,
  "+": zoomIn,
  "=": zoomIn,
  "-": zoomOut,
  0: zoomToFit,
  delete: deleteSelectedItem,
  backspace: deleteSelectedItem,
  escape: handleEscapeKey,
  " ": togglePreviewPlayback,
};

/** The handler for the lowercase `key`, or a falsy value if it is not a shortcut in the current state. */
function findShortcut(key, event) {
  if (event.ctrlKey || event.metaKey) return { z: event.shiftKey ? redoEdit : undoEdit, y: redoEdit }[key];
  if (isDragging()) return key === "escape" ? cancelDrag : null;
  const isPaneFocused = isEditingPair() && panes.some((pane) => pane.contains(event.target));
  if (key === "enter") return isPaneFocused ? handleEnterKey : null;
  if (event.altKey || !hasCompleteMedia()) return null;
  if (!isEditingPair() || key === "n") return getTimelineShortcut(key);
  if (!ARROW_DIRECTIONS[key]) return EDITOR_SHORTCUTS[key];
  const offset = ARROW_DIRECTIONS[key].map((value) => value * (event.shiftKey ? SHIFT_MULTIPLIER : 1));
  if (view.trajectoryIndex !== null) return () => nudgeSelection(offset);
  return isPaneFocused ? () => moveCursor(offset) : null;
}

/** Whether the focused control has its own behavior for `key`. */
function isHandledByControl(key, target) {
  if (target.closest("select, textarea, dialog, video, .menu, input:not([type=range], [type=checkbox])")) return true;
  if (ARROW_DIRECTIONS[key] && target.closest("input")) return true;
  return key === " " && target.closest("button, a, summary, [type=checkbox]") !== null;
}

document.onkeydown = (event) => {
  const key = event.key?.toLowerCase();
  if (event.defaultPrevented || isHandledByControl(key, event.target)) return;
  const handler = findShortcut(key, event);
  if (!handler) return;
  event.preventDefault();
  handler(event);
};

// The tab order is the start pane, which shows the cursor, and then each control point, which becomes selected.
panes[0].addEventListener("focusin", ({ target }) => {
  if (isRestoringFocus() || isDragging()) return;
  const trajectoryIndex = Number(target.closest("[data-trajectory]")?.dataset.trajectory);
  const pointIndex = Number(target.dataset.point);
  const isSelected = trajectoryIndex === view.trajectoryIndex && pointIndex === view.pointIndex;
  if (pointIndex >= 0 && !isSelected) {
    updateView({ trajectoryIndex, pointIndex });
    revealPoint(getSelectedTrajectory()[pointIndex]);
  }
  if (target !== panes[0] || !target.matches(":focus-visible")) return;
  keyboardCursor.point ??= getViewportCenter();
  updateView({ trajectoryIndex: null });
});
