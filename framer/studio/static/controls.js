// The paths and objects of a state as one flat list of "controls", which is how they are reordered and merged.
//
// A control is { id, pair, size } with either `points` (a path) or `number`, `mask` and `curve` (an object).
// `pair` is the keys of two images, or a video's file and a frame index. `size` is that of its coordinate system.
// A control that does not fit the current images is kept in `state.detached`, and returns when it fits again.

import { roundPoint } from "./curves.js";
import { generateId, isDeepEqual } from "./values.js";

/** `track_ids[i]` is the stable id of `tracks[i]`. */
export const createEmptySegment = () => ({ tracks: [], track_ids: [], regions: [] });
export const getSegments = (state) => (state.video ? state.video.gaps : state.segments);
export const getSize = ({ width, height }) => [width, height];
const isInBounds = (point, size) => point.every((value, axis) => value >= -0.5 && value <= size[axis]);

export function appendTrajectory(segment, points, id = generateId()) {
  segment.tracks.push(points);
  segment.track_ids.push(id);
}

export function removeTrajectory(segment, index) {
  segment.tracks.splice(index, 1);
  segment.track_ids.splice(index, 1);
}

/** An object keeps its number for as long as it exists. */
export function appendRegion(segment, region) {
  const numbers = segment.regions.map(({ number }) => number);
  const isAvailable = region.number !== undefined && !numbers.includes(region.number);
  segment.regions.push({ ...region, number: isAvailable ? region.number : Math.max(0, ...numbers) + 1 });
}

/**
 * Complete a state from an older project, a take or a drags file, in place: add missing segments and ids.
 * `createId` receives a control's position. Tabs that load the same stored state must derive the same ids from it.
 */
export function normalizeState(state, createId = () => generateId()) {
  state.detached ??= [];
  state.segments = state.images.map((_, index) => state.segments[index] ?? {});
  const segments = getSegments(state);
  for (const [pairIndex, { tracks = [], track_ids: ids = [], regions = [] }] of Object.entries(segments)) {
    const segment = createEmptySegment();
    for (const [index, points] of tracks.entries()) {
      appendTrajectory(segment, points, ids[index] ?? createId(`path-${pairIndex}-${index}`));
    }
    for (const [index, region] of regions.entries()) {
      appendRegion(segment, { ...region, id: region.id ?? createId(`object-${pairIndex}-${index}`) });
    }
    segments[pairIndex] = segment;
  }
  // Format version 1 could store an out point before the in point.
  if (state.video && !hasValidTrim(state.video)) state.video.end = null;
  return state;
}

export const hasValidTrim = ({ start, end }) => end === null || start < end;

/** The key pairs of consecutive images, including the pair that closes a loop. */
const listPairs = (images) => images.map(({ key }, index) => [key, images[(index + 1) % images.length].key]);

/** The index of the segment of `state` that can hold `control`, or -1. */
export function findPairIndex({ pair, size }, { images, video }) {
  if (video) return pair[0] === video.file ? pair[1] : -1;
  const hasSameSize = images.length > 0 && isDeepEqual(size, getSize(images[0]));
  return hasSameSize ? listPairs(images).findIndex((candidate) => isDeepEqual(candidate, pair)) : -1;
}

export function listControls(state) {
  const pairs = listPairs(state.images);
  const attached = Object.entries(getSegments(state)).flatMap(([pairIndex, segment]) => {
    const pair = state.video ? [state.video.file, Number(pairIndex)] : pairs[pairIndex];
    const size = getSize(state.video ?? state.images[0]);
    const paths = segment.tracks.map((points, index) => ({ id: segment.track_ids[index], points }));
    return [...paths, ...segment.regions].map((control) => ({ ...control, pair, size }));
  });
  return [...attached, ...state.detached];
}

export const isObject = (control) => "mask" in control;

/** The inverse of `listControls`: replace the segments and detached controls of `state`. */
export function assignControls(state, controls) {
  state.segments = state.images.map(createEmptySegment);
  state.detached = [];
  if (state.video) state.video.gaps = {};
  const segments = getSegments(state);
  for (const control of controls) {
    const pairIndex = findPairIndex(control, state);
    if (pairIndex < 0) {
      state.detached.push(control);
      continue;
    }
    segments[pairIndex] ??= createEmptySegment();
    const { pair, size, ...content } = control;
    if (isObject(control)) appendRegion(segments[pairIndex], content);
    else appendTrajectory(segments[pairIndex], control.points, control.id);
  }
}

/** Whether the paths between the two images of `pair` run in the opposite direction in `newPairs`. */
function isPairReversed(pair, paths, oldPairs, newPairs) {
  const joinsSameImages = (other) => other.includes(pair[0]) && other.includes(pair[1]);
  const newPair = newPairs.find(joinsSameImages);
  if (!newPair) return false;
  const oldPair = oldPairs.find(joinsSameImages);
  return oldPair ? oldPair[0] !== newPair[0] : !paths.some((path) => isDeepEqual(path.pair, newPair));
}

/** The factors by which a control's start and end image are scaled when `images[0]` defines the coordinates. */
export function computePairScales({ pair, size }, images) {
  // Every image is scaled to cover the first one, and center-cropped to its size.
  const getCoverScale = (image, [width, height]) => Math.max(width / image.width, height / image.height);
  const pairImages = pair.map((key) => images.find((image) => image.key === key));
  return pairImages.map((image) => getCoverScale(image, getSize(images[0])) / getCoverScale(image, size));
}

/** Whether the pair of `control` is in `images`, but its coordinates refer to another size. */
export function needsRescaling(control, images) {
  const isInClip = listPairs(images).some((pair) => isDeepEqual(pair, control.pair));
  return isInClip && !isDeepEqual(control.size, getSize(images[0]));
}

function rescalePath(path, images) {
  const size = getSize(images[0]);
  const [startScale, endScale] = computePairScales(path, images);
  const points = path.points.map((point, index) => {
    const scale = startScale + ((endScale - startScale) * index) / Math.max(1, path.points.length - 1);
    return roundPoint(point.map((value, axis) => (value + 0.5 - path.size[axis] / 2) * scale + size[axis] / 2 - 0.5));
  });
  return { ...path, size, points };
}

/**
 * Adapt the paths among `controls` to a new order of images: reverse them with their pair, and rescale them.
 * A path that would then start outside the image is left as it is. So is an object, whose mask is of its start image.
 */
export function adaptPaths(controls, oldImages, newImages) {
  const paths = controls.filter((control) => !isObject(control));
  const [oldPairs, newPairs] = [oldImages, newImages].map(listPairs);
  return controls.map((control) => {
    if (isObject(control)) return control;
    let path = control;
    if (isPairReversed(path.pair, paths, oldPairs, newPairs)) {
      path = { ...path, pair: path.pair.toReversed(), points: path.points.toReversed() };
    }
    if (needsRescaling(path, newImages)) path = rescalePath(path, newImages);
    return isInBounds(path.points[0], path.size) ? path : control;
  });
}
