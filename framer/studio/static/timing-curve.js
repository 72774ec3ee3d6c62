// The editor for the timing curve of the whole clip or of the selected region.
//
// A curve maps time to distance, both in [0, 1]. It is the name of an easing function or a list of [time, distance]
// knots. The first and last knots are fixed, so they have no handles.

import { addVectors, clamp, createPchip, sampleUnitInterval } from "./curves.js";
import {
  COLORS,
  createHtml,
  createSvg,
  getElement,
  isTouchDevice,
  memoizeRender,
  PLOT_DIRECTIONS,
  replaceChildrenKeepingFocus,
} from "./dom.js";
import { attachPlotGestures, isDragging, PRIMARY_BUTTON } from "./drag.js";
import { commitEdit, getSegment, project, revertEdit, updateView, view } from "./store.js";
import { isDeepEqual } from "./values.js";
import { getRegionColor } from "./viewport.js";

const PLOT_WIDTH = 1.8; // in SVG user units; the height is 1
const PLOT_SAMPLE_COUNT = 100;
const MIN_KNOT_SPACING = 0.02;
const KEYBOARD_STEP = 0.02;
const EASING_FUNCTIONS = {
  linear: (t) => t,
  in: (t) => t * t,
  out: (t) => t * (2 - t),
  "in-out": (t) => t * t * (3 - 2 * t),
};
/** Curves by the label of their button. */
const PRESETS = {
  Even: "linear",
  Ease: "in-out",
  Wait: [
    [0, 0],
    [0.5, 0],
    [1, 1],
  ],
  Hurry: [
    [0, 0],
    [0.5, 1],
    [1, 1],
  ],
};

const plot = getElement("timing-curve");
const presetToolbar = getElement("timing-presets");

const getCurve = () => getSegment().regions[view.regionIndex]?.curve ?? project.ease;
const toPlotPoint = ([time, distance]) => [PLOT_WIDTH * time, 1 - distance];
const toCurvePoint = ([x, y]) => [x / PLOT_WIDTH, 1 - y];
const getRegionNumber = () => getSegment().regions[view.regionIndex]?.number;

/** The index of the knot whose handle is the event's target, or null. */
function getTargetKnotIndex({ target }) {
  return target.dataset.knot === undefined ? null : Number(target.dataset.knot);
}

function setCurve(curve) {
  if (view.regionIndex === null) project.ease = curve;
  else getSegment().regions[view.regionIndex].curve = curve;
}

function commitCurve(commitOptions) {
  const subject = view.regionIndex === null ? "the clip" : `object ${getRegionNumber()}`;
  commitEdit(`timing ${subject}`, {}, commitOptions);
}

/** A copy of the curve's knots. An easing function is sampled. */
function getKnots() {
  const curve = getCurve();
  if (Array.isArray(curve)) return structuredClone(curve);
  return sampleUnitInterval(curve === "linear" ? 2 : 4).map((time) => [time, EASING_FUNCTIONS[curve](time)]);
}

function moveKnot(index, [time, distance]) {
  const knots = getKnots();
  const minTime = knots[index - 1][0] + MIN_KNOT_SPACING;
  const maxTime = knots[index + 1][0] - MIN_KNOT_SPACING;
  const knot = [clamp(time, minTime, maxTime), clamp(distance, 0, 1)];
  knots[index] = knot.map((value) => Math.round(1000 * value) / 1000);
  setCurve(knots);
}

function removeKnot(index) {
  setCurve(getKnots().toSpliced(index, 1));
  commitCurve();
}

/** Returns the new knot's index, or null if its time is out of range or too close to that of another knot. */
function insertKnot(knot) {
  const knots = getKnots();
  const [newTime] = knot;
  const isTooClose = knots.some(([time]) => Math.abs(time - newTime) < MIN_KNOT_SPACING);
  if (newTime < 0 || newTime > 1 || isTooClose) return null;
  const index = knots.findIndex(([time]) => time > newTime);
  setCurve(knots.toSpliced(index, 0, knot));
  moveKnot(index, knot);
  updateView();
  return index;
}

function splitWidestInterval() {
  const knots = getKnots();
  const widths = knots.slice(1).map(([time], index) => time - knots[index][0]);
  const index = widths.indexOf(Math.max(...widths)) + 1;
  const midpoint = addVectors(knots[index], knots[index - 1]).map((value) => value / 2);
  setCurve(knots.toSpliced(index, 0, midpoint));
  commitCurve();
  plot.querySelector(`[data-knot="${index}"]`).focus();
}

attachPlotGestures(plot, (event, point) => {
  if (event.button !== PRIMARY_BUTTON) return null;
  const existingIndex = getTargetKnotIndex(event);
  const index = existingIndex ?? insertKnot(toCurvePoint(point));
  if (index === null) return null;
  return {
    key: existingIndex ?? undefined,
    onMove(newPoint) {
      moveKnot(index, toCurvePoint(newPoint));
      updateView();
    },
    onEnd: commitCurve,
    onCancel: revertEdit,
    onDoubleClick: () => removeKnot(index),
  };
});
plot.onkeydown = (event) => {
  if (isDragging()) return;
  const index = getTargetKnotIndex(event);
  const direction = PLOT_DIRECTIONS[event.key];
  if (event.key === "Enter") {
    event.preventDefault();
    splitWidestInterval();
  } else if (index !== null && direction) {
    event.preventDefault();
    moveKnot(index, addVectors(getKnots()[index], direction, KEYBOARD_STEP));
    commitCurve({ coalesce: true });
  } else if (index !== null && ["Delete", "Backspace"].includes(event.key)) {
    event.preventDefault();
    removeKnot(index);
  }
};

for (const [label, curve] of Object.entries(PRESETS)) {
  const onclick = () => {
    setCurve(structuredClone(curve));
    commitCurve();
  };
  presetToolbar.append(createHtml("button", { onclick }, label));
}

function createKnotHandle(knot, index) {
  const [cx, cy] = toPlotPoint(knot);
  return createSvg("circle", {
    cx,
    cy,
    r: isTouchDevice() ? 0.075 : 0.05,
    class: "point",
    "data-knot": index,
    "data-key": index,
    tabindex: 0,
    "aria-label": "Timing point",
  });
}

export const renderTimingCurve = memoizeRender(
  () => [getCurve(), getRegionNumber()],
  () => {
    const knots = getKnots();
    const evaluateCurve = EASING_FUNCTIONS[getCurve()] ?? createPchip(knots);
    const points = sampleUnitInterval(PLOT_SAMPLE_COUNT).map((time) => toPlotPoint([time, evaluateCurve(time)]));
    plot.setAttribute("color", view.regionIndex === null ? COLORS[0] : getRegionColor(getRegionNumber()));
    for (const [index, curve] of Object.values(PRESETS).entries()) {
      presetToolbar.children[index].ariaPressed = isDeepEqual(curve, getCurve());
    }
    replaceChildrenKeepingFocus(plot, [
      createSvg("rect", { width: PLOT_WIDTH, height: 1 }),
      createSvg("line", { x1: 0, y1: 1, x2: PLOT_WIDTH, y2: 0 }),
      createSvg("polyline", { class: "line", points }),
      ...knots.map(createKnotHandle).slice(1, -1),
    ]);
  },
);
