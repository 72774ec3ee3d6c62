// Mouse, pen and touch gestures on the two editor panes. Pane 0 shows the start image and pane 1 the end image.
//
// A gesture is an object with the optional handlers `onMove({ paneIndex, point }, event)` and `onEnd(event)`.

import { addVectors, clamp, getDistance, roundPoint, subtractVectors } from "./curves.js";
import { getSvgPoint } from "./dom.js";
import { beginDrag, cancelDrag, DRAG_THRESHOLD, endDrag } from "./drag.js";
import { selectRegionAt } from "./regions.js";
import { commitEdit, getSegment, revertEdit, updateView, view } from "./store.js";
import {
  addTrajectory,
  clampToImage,
  discardSketch,
  finishStroke,
  handleDrawClick,
  setControlPoint,
  startSketch,
  translateTrajectory,
} from "./trajectories.js";
import { getScreenPixelSize, keyboardCursor, moveCamera, panes, renderViewport, sketch } from "./viewport.js";

const MIDDLE_BUTTON = 1;
const RIGHT_BUTTON = 2;
const MAX_WHEEL_DELTA = 30;

const activePointers = new Map(); // the latest event of each pressed pointer, by pointerId
let gesture = null;

const getDragThreshold = () => DRAG_THRESHOLD * getScreenPixelSize();
const isNearImage = (point) => getDistance(point, clampToImage(point)) < 1 + getDragThreshold();

/** Start a gesture. Cancelling it, as a pinch does, restores the selection and a first click that awaits its second. */
function beginGesture(event, paneIndex, startPoint) {
  const previousSketch = { ...sketch };
  const { trajectoryIndex, pointIndex } = view;
  beginDrag(() => {
    gesture = null;
    Object.assign(sketch, previousSketch);
    revertEdit({ trajectoryIndex, pointIndex });
  });
  gesture = createGesture(event, paneIndex, startPoint);
}

/** The pane under the pointer, and the position in its image. Outside both, the gesture's own pane is used. */
function locatePointer(event, originPaneIndex) {
  const otherPaneIndex = 1 - originPaneIndex;
  const { left, right, top, bottom } = panes[otherPaneIndex].getBoundingClientRect();
  const isOverOtherPane =
    event.clientX > left && event.clientX < right && event.clientY > top && event.clientY < bottom;
  const paneIndex = isOverOtherPane ? otherPaneIndex : originPaneIndex;
  return { paneIndex, point: getSvgPoint(panes[paneIndex], event) };
}

const showsEndImage = (paneIndex) => paneIndex === 1 || view.onionSkin;

function handlePaneClick(point, paneIndex) {
  handleDrawClick(point, { canStart: paneIndex === 0, canEnd: showsEndImage(paneIndex) });
}

/** Drag a control point, a whole trajectory, or a midpoint handle, which inserts a control point. */
function createEditGesture(target, startPoint, paneIndex) {
  const trajectoryIndex = Number(target.closest("[data-trajectory]").dataset.trajectory);
  const isInsertion = target.dataset.insertIndex !== undefined;
  const handleIndex = target.dataset.insertIndex ?? target.dataset.point;
  const pointIndex = handleIndex === undefined ? null : Number(handleIndex);
  const getTrajectory = () => getSegment().tracks[trajectoryIndex];
  let originalPoints = null;

  function beginEdit() {
    if (isInsertion) getTrajectory().splice(pointIndex, 0, roundPoint(startPoint));
    originalPoints = structuredClone(getTrajectory());
    updateView({ trajectoryIndex, pointIndex });
  }

  // While a sketch awaits its end point, this press may be the click that provides it.
  if (!sketch.awaitsEndPoint) beginEdit();
  return {
    onMove({ point }) {
      if (!originalPoints) beginEdit();
      const offset = subtractVectors(point, startPoint);
      if (pointIndex === null) translateTrajectory(getTrajectory(), offset, originalPoints);
      else setControlPoint(getTrajectory(), pointIndex, addVectors(originalPoints[pointIndex], offset));
      updateView();
    },
    onEnd() {
      if (!originalPoints && showsEndImage(paneIndex)) {
        handlePaneClick(startPoint, paneIndex);
        return;
      }
      if (!originalPoints) beginEdit();
      commitEdit(isInsertion ? "bending a path" : `moving a ${pointIndex === null ? "path" : "point"}`);
    },
  };
}

/**
 * Draw a trajectory with one stroke or two clicks. A stroke that ends in the other pane gives a straight line.
 * A stroke in the end pane starts where the thing ends up, so it is read backwards.
 */
function createDrawGesture(startPoint, originPaneIndex, onClick = () => handlePaneClick(startPoint, originPaneIndex)) {
  const stroke = [startPoint]; // in the coordinates of the origin pane, even where it strays over the other
  const isBackwards = originPaneIndex === 1;
  const orientPoints = (points) => (isBackwards ? points.toReversed() : points);
  let straightLine = null;
  return {
    onMove({ paneIndex, point }, event) {
      if (stroke.length === 1) {
        discardSketch();
        if (!isBackwards) startSketch(startPoint);
      }
      stroke.push(getSvgPoint(panes[originPaneIndex], event));
      straightLine = paneIndex === originPaneIndex ? null : orientPoints([startPoint, point]);
      sketch.stroke = straightLine ?? orientPoints(stroke);
      renderViewport();
    },
    onEnd({ altKey }) {
      if (stroke.length === 1) onClick();
      else if (straightLine) addTrajectory(straightLine.map(clampToImage));
      else finishStroke(orientPoints(stroke), { snap: !altKey && !isBackwards });
    },
  };
}

function createPanGesture(startPoint, paneIndex) {
  return {
    onMove(_, event) {
      moveCamera(1, null, subtractVectors(startPoint, getSvgPoint(panes[paneIndex], event)));
    },
  };
}

function createGesture(event, paneIndex, startPoint) {
  if (event.button === MIDDLE_BUTTON || event.button === RIGHT_BUTTON) return createPanGesture(startPoint, paneIndex);
  const group = event.target.closest("[data-trajectory]");
  // A finger covers what it touches, so it drags only the selected path. A tap selects another.
  if (group && event.pointerType === "touch" && view.tool === "draw" && !group.matches(".selected")) {
    const selectPath = () => updateView({ trajectoryIndex: Number(group.dataset.trajectory), pointIndex: null });
    return createDrawGesture(startPoint, paneIndex, sketch.awaitsEndPoint ? undefined : selectPath);
  }
  if (group) return createEditGesture(event.target, startPoint, paneIndex);
  if (!isNearImage(startPoint)) return null;
  if (view.tool === "pin") return { onEnd: () => addTrajectory([startPoint]) };
  if (view.tool === "select") return { onEnd: () => selectRegionAt(clampToImage(startPoint), event, paneIndex) };
  return createDrawGesture(startPoint, paneIndex);
}

function getPinchDistance() {
  const [first, second] = [...activePointers.values()].map(({ clientX, clientY }) => [clientX, clientY]);
  return getDistance(first, second);
}

/** Zoom about the finger that did not move, and pan by half the movement of the one that did. */
function handlePinch(pane, event) {
  const previousDistance = getPinchDistance();
  const previousPoint = getSvgPoint(pane, activePointers.get(event.pointerId));
  activePointers.set(event.pointerId, event);
  const otherPointer = [...activePointers.values()].find((pointer) => pointer !== event);
  const panOffset = subtractVectors(previousPoint, getSvgPoint(pane, event)).map((value) => value / 2);
  moveCamera(getPinchDistance() / previousDistance, getSvgPoint(pane, otherPointer), panOffset);
}

function handleWheel(pane, event) {
  // Without a modifier the wheel scrolls the page. A touchpad pinch sets ctrlKey.
  if (!event.ctrlKey && !event.metaKey) return;
  event.preventDefault();
  const delta = clamp(event.deltaY, -MAX_WHEEL_DELTA, MAX_WHEEL_DELTA);
  moveCamera(Math.exp(-delta / 100), getSvgPoint(pane, event));
}

function attachPointerHandlers(pane, paneIndex) {
  let pressPoint = null; // null once the pointer has moved beyond the drag threshold
  pane.onpointerdown = (event) => {
    if (event.isPrimary) activePointers.clear();
    keyboardCursor.point = null;
    activePointers.set(event.pointerId, event);
    pane.setPointerCapture(event.pointerId);
    pressPoint = getSvgPoint(pane, event);
    cancelDrag();
    if (activePointers.size === 1) beginGesture(event, paneIndex, pressPoint);
  };
  pane.onpointermove = (event) => {
    if (!activePointers.has(event.pointerId)) return;
    if (activePointers.size > 1) {
      handlePinch(pane, event);
      return;
    }
    activePointers.set(event.pointerId, event);
    if (pressPoint && getDistance(getSvgPoint(pane, event), pressPoint) < getDragThreshold()) return;
    pressPoint = null;
    gesture?.onMove?.(locatePointer(event, paneIndex), event);
  };
  pane.onpointerup = (event) => {
    activePointers.delete(event.pointerId);
    const finishedGesture = gesture;
    gesture = null;
    endDrag();
    finishedGesture?.onEnd?.(event);
  };
  // This follows pointercancel, and also a press whose release the page does not receive.
  pane.onlostpointercapture = (event) => {
    if (event.target === pane && activePointers.delete(event.pointerId)) cancelDrag();
  };
  pane.oncontextmenu = (event) => event.preventDefault();
  pane.addEventListener("wheel", (event) => handleWheel(pane, event), { passive: false });
}

panes.forEach(attachPointerHandlers);
