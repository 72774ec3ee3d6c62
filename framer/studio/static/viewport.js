// Renders the two editor panes: the images of a pair with its trajectories and region masks.
// SVG user units are image pixels at every zoom level, and integer coordinates are pixel centers.

import { clamp, createTrajectoryCurve, getMidpointBefore, sampleUnitInterval } from "./curves.js";
import { COLORS, createSvg, getElement, isTouchDevice } from "./dom.js";
import {
  getImageSize,
  getImageUrl,
  getProxyUrl,
  getSegment,
  isEditingPair,
  project,
  projectInfo,
  view,
} from "./store.js";
import { isDeepEqual } from "./values.js";
import { getPixelAspectRatio } from "./video-index.js";

const MAX_ZOOM = 32;
const REVEAL_MARGIN = 0.1; // the fraction of the visible extent that stays between a revealed point and the edge
const FRAME_CACHE_SIZE = 16;
const SAMPLES_PER_CONTROL_POINT = 12;
const MASK_OPACITY = { selected: 0.45, unselected: 0.22 };
const HANDLE_RADIUS = 7; // CSS pixels
/** Multiples of HANDLE_RADIUS. */
const HANDLE_SCALE = { endPoint: 1.15, interiorPoint: 0.8, midpoint: 0.6, touchTarget: 2.6, match: 1.8, cursor: 2 };

export const panes = [getElement("start"), getElement("end")];
/**
 * The trajectory that is being drawn: its `stroke`, whether it awaits a second click, and the `match` of its first
 * point in the end image. `pairKey` and `stepId` record the state in which it was started.
 */
export const sketch = {
  stroke: null,
  awaitsEndPoint: false,
  match: null,
  pendingMatch: null,
  pairKey: null,
  stepId: null,
};
/** The crosshair that the arrow keys move. `point` is null while a pointer is in use. */
export const keyboardCursor = { point: null };

const camera = { zoom: 1, center: [0.5, 0.5], imageKey: null }; // `center` is in fractions of the image size
const frameCache = new Map(); // full-resolution video frames by URL
let restoringFocus = false;
let renderedMaskState = [];

const paneLayers = panes.map((pane) => {
  const layers = {
    image: createSvg("image"),
    onionSkin: createSvg("image"),
    masks: createSvg("g", { class: "mask-layer" }),
    trajectories: createSvg("g"),
  };
  pane.append(...Object.values(layers));
  return layers;
});

export const isRestoringFocus = () => restoringFocus;
export const getViewportCenter = () => camera.center.map((value, axis) => Math.round(value * getImageSize()[axis]));
/** The size of one CSS pixel in image pixels. */
export const getScreenPixelSize = () => 1 / panes[0].getScreenCTM().a;
export const getRegionColor = (number) => COLORS[number % COLORS.length];
const getTrajectoryColor = (index) => COLORS[index % COLORS.length];

/** Zoom by `zoomFactor` about `anchor` (by default the center), then pan. Both vectors are in image pixels. */
export function moveCamera(zoomFactor, anchor, panOffset = [0, 0]) {
  if (!isEditingPair()) return;
  const size = getImageSize();
  const zoom = clamp(camera.zoom * zoomFactor, 1, MAX_ZOOM);
  const halfExtent = 0.5 / zoom;
  camera.center = camera.center.map((center, axis) => {
    const fixedPoint = anchor ? (anchor[axis] + 0.5) / size[axis] : center;
    const zoomedCenter = fixedPoint + ((center - fixedPoint) * camera.zoom) / zoom;
    return clamp(zoomedCenter + panOffset[axis] / size[axis], halfExtent, 1 - halfExtent);
  });
  camera.zoom = zoom;
  renderViewport();
}

/** Pan a zoomed view just far enough to show `point`. */
export function revealPoint(point) {
  const offset = getImageSize().map((length, axis) => {
    const maxDistance = ((0.5 - REVEAL_MARGIN) * length) / camera.zoom;
    const distance = point[axis] - camera.center[axis] * length;
    return distance - clamp(distance, -maxDistance, maxDistance);
  });
  moveCamera(1, null, offset);
}

/** The URL to display now. A video frame is slow to decode at full resolution, so its proxy is shown until then. */
function getAvailableImageUrl(index) {
  const src = getImageUrl(index);
  if (!project.video) return src;
  const onerror = () => frameCache.delete(src); // The next render requests it again.
  if (!frameCache.has(src)) frameCache.set(src, Object.assign(new Image(), { src, onload: renderViewport, onerror }));
  if (frameCache.size > FRAME_CACHE_SIZE) frameCache.delete(frameCache.keys().next().value);
  return frameCache.get(src).naturalWidth ? src : getProxyUrl(index);
}

/** The opacity of the end image over the start image. The image that the next click refers to dominates. */
function getOnionSkinOpacity() {
  if (!view.onionSkin || view.tool === "select") return 0;
  const opacity = Number(getElement("onion-opacity").value);
  return sketch.awaitsEndPoint ? Math.max(opacity, 1 - opacity) : opacity;
}

/** Unchanged attributes are skipped, since setting `href` again would reload the image. */
function updateAttributes(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) {
    if (element.getAttribute(name) !== String(value)) element.setAttribute(name, value);
  }
}

function clearViewport() {
  for (const layers of paneLayers) {
    layers.image.removeAttribute("href");
    layers.onionSkin.removeAttribute("href");
    layers.trajectories.replaceChildren();
  }
}

function applyCamera() {
  const [width, height] = getImageSize();
  const imageKey = String([projectInfo.id, width, height]);
  if (camera.imageKey !== imageKey) Object.assign(camera, { zoom: 1, center: [0.5, 0.5], imageKey });
  const pixelAspectRatio = getPixelAspectRatio();
  getElement("panes").style.setProperty("--aspect-ratio", (width * pixelAspectRatio) / height);
  getElement("panes").classList.toggle("onion-skin", view.onionSkin);
  // The view box is stretched to the pane, which displays non-square pixels. So it must have the pane's shape.
  const bounds = panes[0].getBoundingClientRect();
  const boxAspectRatio = bounds.width / bounds.height / pixelAspectRatio || width / height;
  const boxWidth = Math.max(width, height * boxAspectRatio) / camera.zoom;
  const boxHeight = boxWidth / boxAspectRatio;
  const left = camera.center[0] * width - boxWidth / 2 - 0.5;
  const top = camera.center[1] * height - boxHeight / 2 - 0.5;
  for (const pane of panes) pane.setAttribute("viewBox", [left, top, boxWidth, boxHeight]);
}

/** Rendering replaces the focused control point, so focus its replacement or else the pane. */
function restoreFocus(pane) {
  restoringFocus = true;
  const target = pane.querySelector(".point.selected") ?? pane;
  target.focus({ preventScroll: true });
  restoringFocus = false;
}

export function renderViewport() {
  if (!isEditingPair()) {
    clearViewport();
    return;
  }
  const focusedPane = panes.find((pane) => pane.contains(document.activeElement));
  const [width, height] = getImageSize();
  const bounds = { x: -0.5, y: -0.5, width, height };
  const imageAttributes = { ...bounds, preserveAspectRatio: "none" };
  applyCamera();
  for (const [paneIndex, layers] of paneLayers.entries()) {
    updateAttributes(layers.image, { ...imageAttributes, href: getAvailableImageUrl(view.pairIndex + paneIndex) });
    updateAttributes(layers.onionSkin, {
      ...imageAttributes,
      href: getAvailableImageUrl(view.pairIndex + 1),
      opacity: getOnionSkinOpacity(),
    });
    const groups = getSegment().tracks.map((trajectory, index) => createTrajectoryGroup(trajectory, index, paneIndex));
    layers.trajectories.replaceChildren(...groups, createSketchGroup(paneIndex));
  }
  renderMasks(bounds);
  if (focusedPane) restoreFocus(focusedPane);
}

const getHandleRadius = (scale) => HANDLE_RADIUS * getScreenPixelSize() * scale;

function createHandle([cx, cy], scale, attributes) {
  const rx = getHandleRadius(scale);
  return createSvg("ellipse", { cx, cy, rx, ry: rx * getPixelAspectRatio(), ...attributes });
}

function createControlPointHandle(trajectory, trajectoryIndex, pointIndex, paneIndex) {
  const isLast = pointIndex > 0 && pointIndex === trajectory.length - 1;
  const scale = pointIndex === 0 || isLast ? HANDLE_SCALE.endPoint : HANDLE_SCALE.interiorPoint;
  const isPin = trajectory.length === 1;
  const handle = createHandle(trajectory[pointIndex], scale, {
    class: "point",
    "data-point": pointIndex,
    tabindex: paneIndex === 0 ? 0 : -1,
    "aria-label": isPin ? `Pin ${trajectoryIndex + 1}` : `Point ${pointIndex + 1} of path ${trajectoryIndex + 1}`,
  });
  handle.classList.toggle("last", isLast);
  handle.classList.toggle("selected", trajectoryIndex === view.trajectoryIndex && pointIndex === view.pointIndex);
  return handle;
}

function createTrajectoryGroup(trajectory, trajectoryIndex, paneIndex) {
  const isSelected = trajectoryIndex === view.trajectoryIndex;
  const isPin = trajectory.length === 1;
  const group = createSvg("g", {
    "data-trajectory": trajectoryIndex,
    color: getTrajectoryColor(trajectoryIndex),
    class: isSelected ? "selected" : "",
  });
  if (!isPin) {
    const times = sampleUnitInterval(SAMPLES_PER_CONTROL_POINT * trajectory.length);
    const points = times.map(createTrajectoryCurve(trajectory));
    group.append(
      createSvg("polyline", { points, class: "hit-area" }),
      createSvg("polyline", { points, class: "line" }),
    );
  }
  if (isTouchDevice() && isSelected) {
    for (const [index, point] of trajectory.entries()) {
      group.append(createHandle(point, HANDLE_SCALE.touchTarget, { class: "touch-target", "data-point": index }));
    }
  }
  if (isSelected) {
    for (let index = 1; index < trajectory.length; index++) {
      const midpoint = getMidpointBefore(trajectory, index);
      group.append(createHandle(midpoint, HANDLE_SCALE.midpoint, { class: "midpoint", "data-insert-index": index }));
    }
  }
  for (const pointIndex of trajectory.keys()) {
    group.append(createControlPointHandle(trajectory, trajectoryIndex, pointIndex, paneIndex));
  }
  const isEditable = view.tool === "draw" || (view.tool === "pin" && isPin);
  if (!isEditable) group.setAttribute("pointer-events", "none");
  return group;
}

function createSketchGroup(paneIndex) {
  const { stroke, match } = sketch;
  const group = createSvg("g", { color: getTrajectoryColor(getSegment().tracks.length), "pointer-events": "none" });
  if (stroke) {
    group.append(createSvg("polyline", { points: stroke, class: "line" }));
    group.append(createHandle(stroke[0], HANDLE_SCALE.endPoint, { class: "point" }));
  }
  if (match && (paneIndex === 1 || view.onionSkin || !sketch.awaitsEndPoint)) {
    group.append(createHandle(match, HANDLE_SCALE.match, { class: "match" }));
  }
  if (keyboardCursor.point && view.trajectoryIndex === null) {
    const [x, y] = keyboardCursor.point;
    const radius = getHandleRadius(HANDLE_SCALE.cursor);
    const d = `M${x - radius} ${y}h${2 * radius}M${x} ${y - radius}v${2 * radius}`;
    group.append(createSvg("path", { d, class: "cursor outline" }), createSvg("path", { d, class: "cursor" }));
  }
  return group;
}

function renderMasks(bounds) {
  // The masks are long data URLs, so they are compared directly instead of being serialized by `memoizeRender`.
  const masks = getSegment().regions.map(({ mask }) => mask);
  const numbers = getSegment().regions.map(({ number }) => number);
  const maskState = [view.regionIndex, bounds.width, bounds.height, numbers, ...masks];
  if (isDeepEqual(maskState, renderedMaskState)) return;
  renderedMaskState = maskState;
  const overlays = masks.flatMap((mask, index) => {
    const id = `mask-${index}`;
    const opacity = index === view.regionIndex ? MASK_OPACITY.selected : MASK_OPACITY.unselected;
    return [
      createSvg("mask", { id }, createSvg("image", { ...bounds, preserveAspectRatio: "none", href: mask })),
      createSvg("rect", { ...bounds, mask: `url(#${id})`, fill: getRegionColor(numbers[index]), opacity }),
    ];
  });
  paneLayers[0].masks.replaceChildren(...overlays);
}

new ResizeObserver(renderViewport).observe(panes[0]);
