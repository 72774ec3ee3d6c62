// The timeline of a video: a ruler, a filmstrip with trim handles and markers, and the speed curve on a log2 axis.

import { clamp, roundTo, sampleUnitInterval } from "./curves.js";
import {
  createSvg,
  getElement,
  isTouchDevice,
  memoizeRender,
  PLOT_DIRECTIONS,
  readNumberField,
  replaceChildrenKeepingFocus,
  setNumberField,
} from "./dom.js";
import { attachPlotGestures, isDragging, PRIMARY_BUTTON } from "./drag.js";
import { commitEdit, getImageSize, getProxyUrl, project, revertEdit, updateView, view } from "./store.js";
import { pluralize } from "./text.js";
import { describeUnusedGaps, getTimeMap, listLowConfidenceGaps } from "./time-map.js";
import {
  addKnotOnCurve,
  addSpeedRamp,
  getFrameDuration,
  getTrimLabel,
  insertSpeedKnot,
  moveSpeedKnot,
  removeSpeedKnot,
  SPEED_EDIT_LABEL,
  setConstantSpeed,
  setTrimPoint,
  trimAtFrame,
} from "./video-edits.js";
import {
  createSpeedCurve,
  findFrameIndex,
  getPixelAspectRatio,
  getTrimRange,
  hasVideoIndex,
  videoAnalysis,
} from "./video-index.js";
import {
  addTimeListener,
  getPlayheadPosition,
  getTimeAfterSteps,
  player,
  seekVideo,
  setVideoPlaying,
} from "./video-player.js";

// Layout in CSS pixels.
const MARGIN = 16;
const RULER_HEIGHT = 20;
const FILMSTRIP_HEIGHT = 48;
const CURVE_TOP = RULER_HEIGHT + FILMSTRIP_HEIGHT + 28;
const CURVE_HEIGHT = 124;
const FULL_HEIGHT = CURVE_TOP + CURVE_HEIGHT + 12;
const COLLAPSED_HEIGHT = CURVE_TOP - 16; // without the speed curve, while an interval is being edited
const SCRUB_AREA_BOTTOM = CURVE_TOP - 10;
const TRIM_HANDLE_WIDTH = 12;
const MIN_TILE_WIDTH = 32;
const MAX_TILE_WIDTH = 120;
const MIN_TICK_SPACING = 56;

const TICK_INTERVALS = [0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 120, 300, 600, 1200]; // seconds
const DEFAULT_OCTAVE_RANGE = { min: -4, max: 1 }; // speeds from 1/16 to 2
const SNAP_OCTAVES = 0.12; // A dragged speed this close to a power of two snaps to it.
const KEYBOARD_STEPS_PER_OCTAVE = 4;
const SHIFT_MULTIPLIER = 10;
const MIN_VISIBLE_FRAMES = 12;
const CURVE_SAMPLE_COUNT = 200;

const plot = getElement("timeline");
const scrollbar = getElement("timeline-scroll");
const knotForm = getElement("knot-form");
const constantSpeedButtons = getElement("constant-speeds").querySelectorAll("button");
const playhead = createSvg(
  "g",
  { class: "playhead" },
  createSvg("line", { y1: 6, y2: FULL_HEIGHT }),
  createSvg("path", { d: "M-6 2h12l-6 9z" }),
);
const visibleRange = { videoKey: null, startTime: 0, zoom: 1 };
let octaveRange = DEFAULT_OCTAVE_RANGE;
let followsPlayhead = true; // false from a pan until the next seek by the user

// Coordinate conversions

const getPlotWidth = () => plot.clientWidth - 2 * MARGIN;
const getVisibleDuration = () => videoAnalysis.index.duration / visibleRange.zoom;
const getOctaveCount = () => octaveRange.max - octaveRange.min;
const convertTimeToX = (time) => MARGIN + ((time - visibleRange.startTime) / getVisibleDuration()) * getPlotWidth();
const convertSpeedToY = (speed) => CURVE_TOP + (CURVE_HEIGHT * (octaveRange.max - Math.log2(speed))) / getOctaveCount();

function convertXToTime(x) {
  const time = visibleRange.startTime + ((x - MARGIN) / getPlotWidth()) * getVisibleDuration();
  return clamp(time, 0, videoAnalysis.index.duration);
}

function convertYToSpeed(y) {
  const octavesFromTop = ((y - CURVE_TOP) / CURVE_HEIGHT) * getOctaveCount();
  const octave = clamp(octaveRange.max - octavesFromTop, octaveRange.min, octaveRange.max);
  const nearestOctave = Math.round(octave);
  return Math.abs(octave - nearestOctave) < SNAP_OCTAVES ? 2 ** nearestOctave : roundTo(2 ** octave, 3);
}

function formatSpeed(speed) {
  return speed < 1 && Number.isInteger(1 / speed) ? `1/${1 / speed}` : `${roundTo(speed, 2)}×`;
}

// Navigation

/** The index of the interval at the playhead. The last frame belongs to the interval before it. */
const getPlayheadInterval = () => Math.min(findFrameIndex(player.time), videoAnalysis.index.times.length - 2);

function openIntervalEditor() {
  setVideoPlaying(false);
  if (videoAnalysis.index.times.length > 1) updateView({ pairIndex: getPlayheadInterval(), isEditingInterval: true });
}

export function closeIntervalEditor() {
  updateView({ isEditingInterval: false, trajectoryIndex: null });
}

/** Open the interval that starts at `frameIndex` in the editor. */
export function openInterval(frameIndex) {
  scrubTo(videoAnalysis.index.times[frameIndex]);
  openIntervalEditor();
}

/** Show the middle of an interval, where an interpolation error is largest. */
function scrubToInterval(frameIndex) {
  const { times } = videoAnalysis.index;
  scrubTo((times[frameIndex] + times[frameIndex + 1]) / 2);
}

/** Go to the next marked interval, or with `isBackwards` to the previous one. Both wrap around. */
function scrubToLowConfidenceGap(isBackwards) {
  const gaps = listLowConfidenceGaps();
  const current = getPlayheadInterval();
  if (!gaps.length) return;
  if (isBackwards) scrubToInterval(gaps.findLast((gap) => gap < current) ?? gaps.at(-1));
  else scrubToInterval(gaps.find((gap) => gap > current) ?? gaps[0]);
}

function scrubTo(time) {
  followsPlayhead = true;
  setVideoPlaying(false);
  seekVideo(time);
  // Loading an interval is slow, so during a drag the editor follows only when the pointer is released.
  if (view.isEditingInterval && !isDragging()) openIntervalEditor();
}

/** Step through the source frames and the interpolated ones. The editor steps from interval to interval. */
function stepFrames(offset) {
  const { times } = videoAnalysis.index;
  if (view.isEditingInterval) scrubTo(times[clamp(view.pairIndex + offset, 0, times.length - 1)]);
  else scrubTo(getTimeAfterSteps(offset));
}

function togglePlayback() {
  followsPlayhead = true;
  updateView({ isEditingInterval: false });
  setVideoPlaying(!player.isPlaying);
}

function setStartTime(time) {
  visibleRange.startTime = clamp(time, 0, videoAnalysis.index.duration - getVisibleDuration());
}

/** Scroll so that the playhead is at `fraction` of the visible range. */
const scrollToPlayhead = (fraction) => setStartTime(player.time - fraction * getVisibleDuration());

function panTo(startTime) {
  followsPlayhead = false;
  setStartTime(startTime);
  renderTimeline();
}

const convertWidthToDuration = (width) => (width / getPlotWidth()) * getVisibleDuration();

function zoomTimeline(factor) {
  const maxZoom = Math.max(1, videoAnalysis.index.times.length / MIN_VISIBLE_FRAMES);
  visibleRange.zoom = clamp(visibleRange.zoom * factor, 1, maxZoom);
  scrollToPlayhead(1 / 2);
  updateView();
}

// Input

/** A gesture that edits the project as it moves, and commits the result under `label`. */
function createEditGesture(label, onMove) {
  return {
    onMove(point) {
      onMove(point);
      updateView();
    },
    onEnd() {
      if (view.isEditingInterval) openIntervalEditor();
      commitEdit(label);
    },
    onCancel: revertEdit,
  };
}

function createKnotGesture(knotIndex) {
  updateView({ knotIndex });
  return createEditGesture(SPEED_EDIT_LABEL, ([x, y]) =>
    moveSpeedKnot(knotIndex, convertXToTime(x), convertYToSpeed(y)),
  );
}

function createGesture(event, [x, y]) {
  const { knot, trimEdge, interval, lowConfidence } = event.target.dataset;
  if (event.button !== PRIMARY_BUTTON) {
    const { startTime } = visibleRange;
    return { onMove: ([newX]) => panTo(startTime + convertWidthToDuration(x - newX)) };
  }
  if (trimEdge) {
    return createEditGesture(getTrimLabel(trimEdge), ([newX]) => {
      setTrimPoint(trimEdge, convertXToTime(newX));
      scrubTo(convertXToTime(newX));
    });
  }
  if (interval) return { onEnd: () => openInterval(Number(interval)) };
  if (lowConfidence) return { onEnd: () => scrubToInterval(Number(lowConfidence)) };
  if (knot)
    return { ...createKnotGesture(Number(knot)), key: knot, onDoubleClick: () => removeSpeedKnot(Number(knot)) };
  if (y >= SCRUB_AREA_BOTTOM && !view.isEditingInterval) {
    return createKnotGesture(insertSpeedKnot(convertXToTime(x), convertYToSpeed(y)));
  }
  scrubTo(convertXToTime(x));
  return { onMove: ([newX]) => scrubTo(convertXToTime(newX)), onEnd: () => scrubTo(player.time) };
}

function handleWheel(event) {
  if (visibleRange.zoom === 1 || event.ctrlKey) return;
  event.preventDefault();
  panTo(visibleRange.startTime + convertWidthToDuration(event.deltaX + event.deltaY));
}

attachPlotGestures(plot, createGesture);
plot.addEventListener("wheel", handleWheel, { passive: false });
scrollbar.oninput = () => panTo(scrollbar.valueAsNumber * (videoAnalysis.index.duration - getVisibleDuration()));
plot.onkeydown = (event) => {
  if (isDragging()) return;
  const { knot } = event.target.dataset;
  const direction = PLOT_DIRECTIONS[event.key];
  if (!knot || !direction) return;
  event.preventDefault();
  const [time, speed] = project.video.speed[knot];
  const newTime = time + direction[0] * getFrameDuration() * (event.shiftKey ? SHIFT_MULTIPLIER : 1);
  const newSpeed = roundTo(speed * 2 ** (direction[1] / KEYBOARD_STEPS_PER_OCTAVE), 4);
  moveSpeedKnot(Number(knot), newTime, newSpeed);
  commitEdit(SPEED_EDIT_LABEL, {}, { coalesce: true });
};
plot.addEventListener("focusin", ({ target }) => {
  const { knot } = target.dataset;
  if (knot && Number(knot) !== view.knotIndex) updateView({ knotIndex: Number(knot) });
});

/** Click handlers by element id. */
const BUTTON_ACTIONS = {
  "play-video": togglePlayback,
  "previous-frame": () => stepFrames(-1),
  "next-frame": () => stepFrames(1),
  "trim-start": () => trimAtFrame("start", player.time),
  "trim-end": () => trimAtFrame("end", player.time),
  "edit-interval": openIntervalEditor,
  "close-interval": closeIntervalEditor,
  "next-low-confidence": () => scrubToLowConfidenceGap(false),
  "timeline-zoom-in": () => zoomTimeline(2),
  "timeline-zoom-out": () => zoomTimeline(1 / 2),
  "add-ramp": () => addSpeedRamp(player.time),
  "add-knot": () => addKnotOnCurve(player.time),
  "remove-knot": () => removeSpeedKnot(),
};
for (const [id, action] of Object.entries(BUTTON_ACTIONS)) getElement(id).onclick = action;
for (const button of constantSpeedButtons) button.onclick = () => setConstantSpeed(Number(button.value));

knotForm.onchange = ({ target }) => {
  const value = readNumberField(target);
  if (value === null) return;
  const [time, speed] = project.video.speed[view.knotIndex];
  if (target.name === "time") moveSpeedKnot(view.knotIndex, value, speed);
  else moveSpeedKnot(view.knotIndex, time, value);
  renderKnotForm(); // The value may have been limited to the one that it had.
  commitEdit(SPEED_EDIT_LABEL);
};
knotForm.onsubmit = (event) => event.preventDefault();

const SHORTCUTS = {
  " ": togglePlayback,
  arrowleft: ({ shiftKey }) => stepFrames(shiftKey ? -SHIFT_MULTIPLIER : -1),
  arrowright: ({ shiftKey }) => stepFrames(shiftKey ? SHIFT_MULTIPLIER : 1),
  i: BUTTON_ACTIONS["trim-start"],
  o: BUTTON_ACTIONS["trim-end"],
  g: openIntervalEditor,
  n: ({ shiftKey }) => scrubToLowConfidenceGap(shiftKey),
  k: BUTTON_ACTIONS["add-knot"],
  delete: BUTTON_ACTIONS["remove-knot"],
  backspace: BUTTON_ACTIONS["remove-knot"],
  "+": BUTTON_ACTIONS["timeline-zoom-in"],
  "=": BUTTON_ACTIONS["timeline-zoom-in"],
  "-": BUTTON_ACTIONS["timeline-zoom-out"],
};

export const getTimelineShortcut = (key) => (hasVideoIndex() ? SHORTCUTS[key] : null);

// Rendering

const createTooltip = (text) => createSvg("title", {}, text);

function createRuler() {
  const pixelsPerSecond = getPlotWidth() / getVisibleDuration();
  const tickInterval =
    TICK_INTERVALS.find((seconds) => seconds * pixelsPerSecond > MIN_TICK_SPACING) ?? TICK_INTERVALS.at(-1);
  const firstTick = Math.ceil(visibleRange.startTime / tickInterval);
  const tickCount = Math.ceil(getVisibleDuration() / tickInterval) + 1;
  const times = Array.from({ length: tickCount }, (_, index) => roundTo((firstTick + index) * tickInterval, 3));
  return times.flatMap((time) => {
    const x = convertTimeToX(time);
    if (x >= getPlotWidth()) return [];
    return [
      createSvg("line", { class: "gridline", x1: x, x2: x, y1: 6, y2: RULER_HEIGHT }),
      createSvg("text", { x: x + 4, y: 14 }, `${time} s`),
    ];
  });
}

function createFilmstrip() {
  const imageWidth = getImageSize()[0] * getPixelAspectRatio();
  const imageHeight = getImageSize()[1];
  const tileWidth = clamp((FILMSTRIP_HEIGHT * imageWidth) / imageHeight, MIN_TILE_WIDTH, MAX_TILE_WIDTH);
  const tiles = Array.from({ length: Math.ceil(getPlotWidth() / tileWidth) }, (_, index) => {
    const centerTime = convertXToTime(MARGIN + (index + 0.5) * tileWidth);
    const href = getProxyUrl(findFrameIndex(centerTime));
    const image = createSvg("image", { href, width: imageWidth, height: imageHeight, preserveAspectRatio: "none" });
    const bounds = { x: index * tileWidth, width: tileWidth, height: FILMSTRIP_HEIGHT };
    const viewBox = [0, 0, imageWidth, imageHeight];
    return createSvg("svg", { ...bounds, viewBox, preserveAspectRatio: "xMidYMid slice" }, image);
  });
  return createSvg("svg", { x: MARGIN, y: RULER_HEIGHT, width: getPlotWidth(), height: FILMSTRIP_HEIGHT }, ...tiles);
}

function createCutMarker(frameIndex) {
  const x = convertTimeToX(videoAnalysis.index.times[frameIndex + 1]);
  const d = `M${x} ${RULER_HEIGHT}v${FILMSTRIP_HEIGHT}l-5 8h10l-5 -8`;
  return createSvg("path", { class: "cut-marker", d }, createTooltip("A cut: the two shots are not blended"));
}

function getIntervalX(frameIndex) {
  const { times } = videoAnalysis.index;
  return convertTimeToX((times[frameIndex] + (times[frameIndex + 1] ?? times[frameIndex])) / 2);
}

function createLowConfidenceMarker(frameIndex) {
  const d = `M${getIntervalX(frameIndex)} ${RULER_HEIGHT + FILMSTRIP_HEIGHT - 6}l-8 15h16z`;
  const tooltip = createTooltip(`The motion after frame ${frameIndex} is uncertain`);
  return createSvg("path", { class: "low-confidence-marker", d, "data-low-confidence": frameIndex }, tooltip);
}

/** The marker of an interval that has trajectories or regions. */
function createIntervalMarker(frameIndex) {
  const isUnused = getTimeMap()?.unused_gaps.includes(frameIndex);
  const attributes = {
    class: isUnused ? "interval-marker unused" : "interval-marker",
    cx: getIntervalX(frameIndex),
    cy: RULER_HEIGHT + FILMSTRIP_HEIGHT,
    r: isTouchDevice() ? 9 : 6,
    "data-interval": frameIndex,
  };
  return createSvg("circle", attributes, createTooltip(isUnused ? "A mended gap that has no effect" : "A mended gap"));
}

function createTrimOverlay(left, right) {
  const width = Math.max(0, right - left);
  const height = FULL_HEIGHT - RULER_HEIGHT;
  return createSvg("rect", { class: "trim-overlay", x: left, y: RULER_HEIGHT, width, height });
}

function createTrimHandle(edge, x) {
  const attributes = {
    class: "trim-handle",
    x,
    y: RULER_HEIGHT - 2,
    width: TRIM_HANDLE_WIDTH,
    height: FILMSTRIP_HEIGHT + 4,
    rx: 3,
    "data-trim-edge": edge,
  };
  return createSvg("rect", attributes, createTooltip(edge === "start" ? "In point" : "Out point"));
}

function createTrimControls() {
  const [startX, endX] = getTrimRange().map((time) =>
    clamp(convertTimeToX(time), -MARGIN, getPlotWidth() + 3 * MARGIN),
  );
  return [
    createTrimOverlay(MARGIN, startX),
    createTrimOverlay(endX, getPlotWidth() + MARGIN),
    createTrimHandle("start", startX - TRIM_HANDLE_WIDTH),
    createTrimHandle("end", endX),
  ];
}

function createSpeedGridline(speed) {
  const y = convertSpeedToY(speed);
  const className = speed === 1 ? "gridline unit-speed" : "gridline";
  return createSvg("line", { class: className, x1: MARGIN, x2: getPlotWidth() + MARGIN, y1: y, y2: y });
}

function createSpeedLabel(speed) {
  const attributes = { x: getPlotWidth() + MARGIN, y: convertSpeedToY(speed) - 4, "text-anchor": "end" };
  return createSvg("text", attributes, formatSpeed(speed));
}

function createSpeedPolyline() {
  const getSpeed = createSpeedCurve();
  const points = sampleUnitInterval(CURVE_SAMPLE_COUNT).map((fraction) => {
    const time = visibleRange.startTime + fraction * getVisibleDuration();
    return [convertTimeToX(time), convertSpeedToY(getSpeed(time))];
  });
  return createSvg("polyline", { class: "line", points });
}

function createKnotHandle([time, speed], index) {
  return createSvg("circle", {
    class: index === view.knotIndex ? "point selected" : "point",
    cx: convertTimeToX(time),
    cy: convertSpeedToY(speed),
    r: isTouchDevice() ? 11 : 7,
    tabindex: 0,
    "data-knot": index,
    "data-key": index,
    "aria-label": `Speed ${formatSpeed(speed)} at ${time} s`,
  });
}

/** The default range of the speed axis, extended to include every knot. */
function computeOctaveRange() {
  const octaves = project.video.speed.map(([, speed]) => Math.log2(speed));
  return {
    min: Math.min(DEFAULT_OCTAVE_RANGE.min, Math.floor(Math.min(...octaves))),
    max: Math.max(DEFAULT_OCTAVE_RANGE.max, Math.ceil(Math.max(...octaves))),
  };
}

function renderKnotForm() {
  const [time, speed] = project.video.speed[view.knotIndex];
  setNumberField(knotForm.elements.time, time);
  setNumberField(knotForm.elements.speed, roundTo(speed, 6));
}

function describeOutput() {
  const [start, end] = getTrimRange();
  const sourceDuration = `${(end - start).toFixed(2)} s`;
  if (!getTimeMap()) return `${sourceDuration} become …`;
  const { duration, unused_gaps: unusedGaps } = getTimeMap();
  const usedGapCount = Object.keys(project.video.gaps).length - unusedGaps.length;
  const suffix = usedGapCount ? `, with ${pluralize(usedGapCount, "mended gap")}` : "";
  return `${sourceDuration} become ${duration.toFixed(2)} s${suffix}. ${describeUnusedGaps(unusedGaps)}`.trim();
}

const renderSpeedPanel = memoizeRender(
  () => [visibleRange.videoKey, project.video.speed, view.knotIndex],
  () => {
    const knots = project.video.speed;
    renderKnotForm();
    getElement("remove-knot").disabled = knots.length < 2;
    for (const button of constantSpeedButtons) {
      button.ariaPressed = knots.length === 1 && knots[0][1] === Number(button.value);
    }
  },
);

const renderPlot = memoizeRender(
  () => [
    visibleRange,
    project.video,
    view.knotIndex,
    view.isEditingInterval,
    plot.clientWidth,
    listLowConfidenceGaps(),
    getTimeMap(),
  ],
  () => {
    // The axis stays fixed during a drag, or the knot would move away from the pointer.
    if (!isDragging()) octaveRange = computeOctaveRange();
    const gridSpeeds = Array.from({ length: getOctaveCount() + 1 }, (_, index) => 2 ** (octaveRange.min + index));
    plot.setAttribute("height", view.isEditingInterval ? COLLAPSED_HEIGHT : FULL_HEIGHT);
    replaceChildrenKeepingFocus(plot, [
      ...createRuler(),
      createFilmstrip(),
      ...gridSpeeds.map(createSpeedGridline),
      createSpeedPolyline(),
      ...createTrimControls(),
      ...gridSpeeds.map(createSpeedLabel),
      ...videoAnalysis.index.cuts.map(createCutMarker),
      ...listLowConfidenceGaps().map(createLowConfidenceMarker),
      ...Object.keys(project.video.gaps).map(Number).map(createIntervalMarker),
      playhead,
      ...project.video.speed.map(createKnotHandle),
    ]);
    scrollbar.hidden = visibleRange.zoom === 1;
    scrollbar.value = visibleRange.startTime / (videoAnalysis.index.duration - getVisibleDuration()) || 0;
    getElement("next-low-confidence").disabled = !listLowConfidenceGaps().length;
    getElement("output-duration").textContent = describeOutput();
  },
);

function renderPlayhead() {
  const { time } = player;
  const isOutOfView = time < visibleRange.startTime || time > visibleRange.startTime + getVisibleDuration();
  if (followsPlayhead && !isDragging() && isOutOfView) {
    scrollToPlayhead(1 / 4);
    renderPlot();
  }
  playhead.setAttribute("transform", `translate(${convertTimeToX(time)})`);
  const speedText = formatSpeed(createSpeedCurve()(time));
  const { frameIndex, subframeIndex, subdivisionCount } = getPlayheadPosition();
  // During playback the fraction would be unreadable, and would make the label's width flicker.
  const fractionText = subframeIndex && !player.isPlaying ? ` + ${subframeIndex}/${subdivisionCount}` : "";
  getElement("playhead-label").textContent = `${time.toFixed(2)} s · frame ${frameIndex}${fractionText} · ${speedText}`;
}

export function renderTimeline() {
  if (!hasVideoIndex()) return;
  const { videoKey, index } = videoAnalysis;
  if (visibleRange.videoKey !== videoKey) Object.assign(visibleRange, { videoKey, startTime: 0, zoom: 1 });
  // Undo can open another interval, and the playhead follows it.
  if (view.isEditingInterval && !isDragging() && getPlayheadInterval() !== view.pairIndex) {
    seekVideo(index.times[view.pairIndex]);
  }
  renderPlot();
  renderSpeedPanel();
  renderPlayhead();
}

addTimeListener(renderPlayhead);
new ResizeObserver(renderTimeline).observe(plot);
