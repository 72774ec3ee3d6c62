// Edits of a video's trim range and speed curve. The curve is a list of [source time in seconds, speed] knots.

import { session } from "./api.js";
import { clamp, roundTo } from "./curves.js";
import { commitEdit, project, view } from "./store.js";
import { createSpeedCurve, findFrameIndex, getTrimRange, videoAnalysis } from "./video-index.js";

const TIME_DIGITS = 3;
const MIN_KNOT_SPACING = 0.002; // seconds
const KNOT_MERGE_DISTANCE = 0.005; // seconds; a new knot this close to another replaces it
const DEFAULT_RAMP_SPEED = 0.125;
const MAX_RAMP_UNIT = 0.25; // seconds
const RAMP_OFFSETS = [-3, -1, 1, 3]; // from the playhead, in ramp units; the inner two knots are slow

export const SPEED_EDIT_LABEL = "changing the speed";

const clampSpeed = (speed) => clamp(speed, session.limits.min_speed, session.limits.max_speed);
export const getFrameDuration = () => 1 / videoAnalysis.index.rate;
export const getTrimLabel = (edge) => `moving the ${edge === "start" ? "in" : "out"} point`;

/** The start time of a frame, rounded down so that it cannot exclude the frame. Null for the end of the video. */
function getBoundaryTime(frameIndex) {
  const { times } = videoAnalysis.index;
  return frameIndex < times.length ? Math.floor(1e6 * times[frameIndex]) / 1e6 : null;
}

/** Move `edge` ("start" or "end") to the frame boundary nearest to `time`. At least one frame stays in the range. */
export function setTrimPoint(edge, time) {
  const { times, duration } = videoAnalysis.index;
  const [start, end] = getTrimRange();
  const halfFrame = getFrameDuration() / 2;
  const isAtVideoEnd = time > duration - halfFrame;
  const boundaryIndex = Math.min(findFrameIndex(time + halfFrame) + (isAtVideoEnd ? 1 : 0), times.length);
  if (edge === "start") project.video.start = getBoundaryTime(Math.min(boundaryIndex, findFrameIndex(end - halfFrame)));
  else project.video.end = getBoundaryTime(Math.max(boundaryIndex, findFrameIndex(start) + 1));
}

/** Make the frame at `time` the first or last of the range. If it lies beyond the opposite edge, that edge is reset. */
export function trimAtFrame(edge, time) {
  const [start, end] = getTrimRange();
  const frameTime = videoAnalysis.index.times[findFrameIndex(time)];
  if (edge === "start" && frameTime >= end) project.video.end = null;
  if (edge === "end" && frameTime < start) project.video.start = 0;
  setTrimPoint(edge, edge === "start" ? frameTime : frameTime + getFrameDuration());
  commitEdit(getTrimLabel(edge));
}

/** The knot stays between its neighbors and within the server's speed limits. */
export function moveSpeedKnot(index, time, speed) {
  const knots = project.video.speed;
  const minTime = (knots[index - 1]?.[0] ?? -Infinity) + MIN_KNOT_SPACING;
  const maxTime = (knots[index + 1]?.[0] ?? Infinity) - MIN_KNOT_SPACING;
  const timeInVideo = clamp(time, 0, videoAnalysis.index.duration);
  knots[index] = [roundTo(clamp(timeInVideo, minTime, maxTime), TIME_DIGITS), clampSpeed(speed)];
}

/** Returns the index of the new knot. */
export function insertSpeedKnot(time, speed) {
  const knots = project.video.speed;
  const knot = [roundTo(time, TIME_DIGITS), clampSpeed(speed)];
  const existingIndex = knots.findIndex(([knotTime]) => Math.abs(knotTime - time) < KNOT_MERGE_DISTANCE);
  if (existingIndex >= 0) {
    knots[existingIndex] = knot;
    return existingIndex;
  }
  const index = knots.filter(([knotTime]) => knotTime < time).length;
  knots.splice(index, 0, knot);
  return index;
}

/** Add a knot at `time` with the curve's current speed there. */
export function addKnotOnCurve(time) {
  const speed = roundTo(createSpeedCurve()(time), 4);
  commitEdit("adding a speed point", { knotIndex: insertSpeedKnot(time, speed) });
}

export function removeSpeedKnot(index = view.knotIndex) {
  if (project.video.speed.length < 2) return;
  project.video.speed.splice(index, 1);
  commitEdit("removing a speed point", { knotIndex: Math.max(0, index - 1) });
}

export function setConstantSpeed(speed) {
  project.video.speed = [[0, speed]];
  commitEdit(SPEED_EDIT_LABEL);
}

/** The speed of the selected knot if that is slow motion, or else the slowest speed on the curve. */
function getRampSpeed() {
  const speeds = project.video.speed.map(([, speed]) => speed);
  return [speeds[view.knotIndex], Math.min(...speeds)].find((speed) => speed < 1) ?? DEFAULT_RAMP_SPEED;
}

/** Add a speed ramp from 1x to slow motion and back around `centerTime`. It replaces a constant speed. */
export function addSpeedRamp(centerTime) {
  const [start, end] = getTrimRange();
  const rampUnit = clamp((end - start) / 12, getFrameDuration(), MAX_RAMP_UNIT);
  const rampSpeed = getRampSpeed();
  const rampKnots = RAMP_OFFSETS.map((offset) => [
    roundTo(centerTime + offset * rampUnit, TIME_DIGITS),
    Math.abs(offset) === 1 ? rampSpeed : 1,
  ]);
  const rampStart = rampKnots[0][0];
  const rampEnd = rampKnots.at(-1)[0];
  const newKnots = rampKnots.filter(([time]) => time >= 0 && time <= videoAnalysis.index.duration);
  if (!newKnots.length) newKnots.push([0, rampSpeed]); // The video is shorter than the slow part.
  const oldKnots = project.video.speed.length > 1 ? project.video.speed : [];
  const retainedKnots = oldKnots.filter(([time]) => time < rampStart || time > rampEnd);
  project.video.speed = [...retainedKnots, ...newKnots].sort((a, b) => a[0] - b[0]);
  const knotIndex = project.video.speed.findIndex((knot) => newKnots.includes(knot) && knot[1] === rampSpeed);
  commitEdit("adding a ramp", { knotIndex });
}
