// The drag that is in progress, and the pointer handling that the timeline and the timing curve share.
//
// A drag modifies the project without committing, so nothing else may replace the project until it has ended.

import { getDistance } from "./curves.js";
import { getSvgPoint, isTouchDevice } from "./dom.js";

export const PRIMARY_BUTTON = 0;
export const DRAG_THRESHOLD = isTouchDevice() ? 9 : 5; // CSS pixels; less movement is a click
const DOUBLE_CLICK_MS = 400;

let activeDrag = null; // { onCancel, promise, resolve }

export const isDragging = () => activeDrag !== null;

export function beginDrag(onCancel) {
  activeDrag = { onCancel, ...Promise.withResolvers() };
}

export function endDrag() {
  activeDrag?.resolve();
  activeDrag = null;
}

/** Abandon the drag and its changes. Returns false if there is none. */
export function cancelDrag() {
  const drag = activeDrag;
  endDrag();
  drag?.onCancel();
  return drag !== null;
}

export async function waitForDragEnd() {
  while (activeDrag) await activeDrag.promise;
}

/**
 * Handle the presses on an SVG `plot`. `createGesture(event, point)` returns null or a gesture with optional members:
 * `onMove(point)`, `onEnd()`, `onCancel()`, and `onDoubleClick()` with a `key` that identifies what was clicked.
 * Points are in the plot's user units. A press that moves is never part of a double click.
 */
export function attachPlotGestures(plot, createGesture) {
  let press = null; // { gesture, event, hasMoved }
  let lastClick = {};
  plot.onpointerdown = (event) => {
    cancelDrag();
    if (!event.isPrimary) return;
    beginDrag(() => {
      const gesture = press?.gesture;
      press = null;
      gesture?.onCancel?.();
    });
    press = { gesture: createGesture(event, getSvgPoint(plot, event)), event, hasMoved: false };
    plot.setPointerCapture(event.pointerId);
  };
  plot.onpointermove = (event) => {
    if (event.pointerId !== press?.event.pointerId) return;
    const distance = getDistance([event.clientX, event.clientY], [press.event.clientX, press.event.clientY]);
    press.hasMoved ||= distance >= DRAG_THRESHOLD;
    if (press.hasMoved) press.gesture?.onMove?.(getSvgPoint(plot, event));
  };
  plot.onpointerup = (event) => {
    if (event.pointerId !== press?.event.pointerId) return;
    const { gesture, hasMoved, event: pressEvent } = press;
    press = null;
    endDrag();
    const key = hasMoved ? undefined : gesture?.key;
    const isDoubleClick =
      key !== undefined && key === lastClick.key && pressEvent.timeStamp - lastClick.time < DOUBLE_CLICK_MS;
    lastClick = isDoubleClick ? {} : { key, time: event.timeStamp };
    if (isDoubleClick) gesture.onDoubleClick();
    else gesture?.onEnd?.();
  };
  // This follows pointercancel, and also a press whose release the page does not receive.
  plot.onlostpointercapture = (event) => {
    if (event.target === plot && event.pointerId === press?.event.pointerId) cancelDrag();
  };
  plot.oncontextmenu = (event) => event.preventDefault();
}
