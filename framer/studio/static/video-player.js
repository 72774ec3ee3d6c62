// Plays the video along its speed curve. Interpolated frames are cached per interval between two source frames and
// do not depend on the curve, so an edit of the curve takes effect immediately.

import { requestStream } from "./api.js";
import { clamp } from "./curves.js";
import { getElement } from "./dom.js";
import { createPairRequest, getProjectRoute, getProxyUrl, getSegment, project, view } from "./store.js";
import {
  createSpeedCurve,
  findFrameIndex,
  getPixelAspectRatio,
  getTrimRange,
  hasVideoIndex,
  videoAnalysis,
} from "./video-index.js";

const MAX_SUBDIVISIONS = 16;
const OCTAVE_TOLERANCE = 0.1; // A speed this far below a power of two does not double the subdivisions.
const SUBFRAME_TOLERANCE = 1e-3; // for rounding errors, as a fraction of a subframe
const PREFETCH_FRAME_COUNT = 12;
const PREFETCH_INTERVAL_COUNT = 150;
const FRAME_CACHE_SIZE = 600;
const INTERVAL_CACHE_SIZE = 400;
const RETRY_DELAY_MS = 3000;
const IDLE_DELAY_MS = 200;
const MAX_TIME_STEP_MS = 100;

/** `time` is in seconds of the source. */
export const player = { time: 0, isPlaying: false };

const canvas = getElement("video-canvas");
const statusLabel = getElement("video-status");
const frameCache = new Map(); // proxy images by URL
const intervalCache = new Map(); // lists of interpolated images by `getIntervalKey`
const timeListeners = [];
let previousTimestamp = 0;
let displayedImage = null;
let isPrefetching = false;
let currentVideoKey = null;

const createImage = (src) => Object.assign(new Image(), { src });
const isLoaded = (image) => image?.complete && image.naturalWidth > 0;
const getIntervalKey = (frameIndex) => `${getProxyUrl(frameIndex)} ${JSON.stringify(getSegment(frameIndex))}`;
export const addTimeListener = (listener) => timeListeners.push(listener);

/** Insert into a Map with first-in, first-out eviction. */
function addToCache(cache, key, value, maxSize) {
  cache.set(key, value);
  if (cache.size > maxSize) cache.delete(cache.keys().next().value);
}

function loadProxyFrame(frameIndex) {
  const url = getProxyUrl(frameIndex);
  if (!frameCache.has(url)) {
    const image = createImage(url);
    image.onerror = () => setTimeout(() => frameCache.delete(url), RETRY_DELAY_MS);
    addToCache(frameCache, url, image, FRAME_CACHE_SIZE);
  }
  return frameCache.get(url);
}

/** The number of frames to show for the interval after `frameIndex`: a power of two, or 1 for an unedited cut. */
function getSubdivisionCount(frameIndex, getSpeed) {
  const { times, cuts } = videoAnalysis.index;
  const isHeldCut = cuts.includes(frameIndex) && !getSegment(frameIndex).tracks.length;
  if (frameIndex >= times.length - 1 || isHeldCut) return 1;
  const slowdownOctaves = Math.log2(1 / getSpeed(times[frameIndex]));
  return clamp(2 ** Math.ceil(slowdownOctaves - OCTAVE_TOLERANCE), 1, MAX_SUBDIVISIONS);
}

/** The playhead as { frameIndex, subframeIndex, subdivisionCount }. Subframe 0 is the source frame itself. */
export function getPlayheadPosition() {
  const { times } = videoAnalysis.index;
  const frameIndex = findFrameIndex(player.time);
  const subdivisionCount = getSubdivisionCount(frameIndex, createSpeedCurve());
  const fraction = (player.time - times[frameIndex]) / (times[frameIndex + 1] - times[frameIndex]) || 0;
  const subframeIndex = clamp(Math.floor(fraction * subdivisionCount + SUBFRAME_TOLERANCE), 0, subdivisionCount - 1);
  return { frameIndex, subframeIndex, subdivisionCount };
}

/** The source time of the frame, source or interpolated, that is `offset` frames from the playhead. */
export function getTimeAfterSteps(offset) {
  const { times } = videoAnalysis.index;
  const getSpeed = createSpeedCurve();
  let { frameIndex, subframeIndex } = getPlayheadPosition();
  subframeIndex += offset;
  while (subframeIndex < 0 && frameIndex > 0) {
    frameIndex -= 1;
    subframeIndex += getSubdivisionCount(frameIndex, getSpeed);
  }
  while (frameIndex < times.length - 1 && subframeIndex >= getSubdivisionCount(frameIndex, getSpeed)) {
    subframeIndex -= getSubdivisionCount(frameIndex, getSpeed);
    frameIndex += 1;
  }
  const intervalDuration = (times[frameIndex + 1] ?? times[frameIndex]) - times[frameIndex];
  return (
    times[frameIndex] + (intervalDuration * Math.max(0, subframeIndex)) / getSubdivisionCount(frameIndex, getSpeed)
  );
}

function setStatus(text) {
  if (statusLabel.textContent !== text) statusLabel.textContent = text;
}

/**
 * The first interval from the playhead on that has too few cached frames, wrapping around the trim range.
 * While paused, only the interval at the playhead is considered, so that the server stays idle.
 */
function findUncachedInterval(getSpeed) {
  const range = player.isPlaying ? getTrimRange() : [player.time, player.time];
  const [firstIndex, lastIndex] = range.map(findFrameIndex);
  const frameCount = lastIndex - firstIndex + 1;
  const playheadOffset = clamp(findFrameIndex(player.time), firstIndex, lastIndex) - firstIndex;
  const searchCount = Math.min(PREFETCH_INTERVAL_COUNT, frameCount);
  for (let offset = 0; offset < searchCount; offset++) {
    const frameIndex = firstIndex + ((playheadOffset + offset) % frameCount);
    const cachedCount = intervalCache.get(getIntervalKey(frameIndex))?.length ?? 1;
    if (getSubdivisionCount(frameIndex, getSpeed) > cachedCount) return frameIndex;
  }
  return null;
}

async function fetchInterval(frameIndex, subdivisionCount) {
  const key = getIntervalKey(frameIndex);
  const request = { ...createPairRequest(frameIndex), subdivision_count: subdivisionCount };
  const encodedFrames = await requestStream(getProjectRoute("preview/gap"), request);
  // The last frame is the first of the next interval.
  const images = encodedFrames.slice(0, -1).map((base64) => createImage(`data:image/jpeg;base64,${base64}`));
  addToCache(intervalCache, key, images, INTERVAL_CACHE_SIZE);
}

async function prefetchNextInterval() {
  const getSpeed = createSpeedCurve();
  const frameIndex = findUncachedInterval(getSpeed);
  let delay = 0;
  isPrefetching = true;
  try {
    if (frameIndex === null) {
      setStatus("");
      delay = IDLE_DELAY_MS;
    } else {
      await fetchInterval(frameIndex, getSubdivisionCount(frameIndex, getSpeed));
      setStatus("Making in-betweens…");
    }
  } catch (error) {
    setStatus(`No in-betweens, trying again: ${error.message}`);
    delay = RETRY_DELAY_MS;
  }
  setTimeout(() => {
    isPrefetching = false;
  }, delay);
}

function drawCurrentFrame() {
  const { times } = videoAnalysis.index;
  const frameIndex = findFrameIndex(player.time);
  const interpolated = intervalCache.get(getIntervalKey(frameIndex)) ?? [];
  const intervalDuration = times[frameIndex + 1] - times[frameIndex];
  const fraction = (player.time - times[frameIndex]) / intervalDuration;
  const subframeIndex = Math.floor(interpolated.length * fraction + SUBFRAME_TOLERANCE);
  const hasSubframe = subframeIndex > 0 && isLoaded(interpolated[subframeIndex]);
  const image = hasSubframe ? interpolated[subframeIndex] : loadProxyFrame(frameIndex);
  if (player.isPlaying) {
    const prefetchEnd = Math.min(times.length, frameIndex + PREFETCH_FRAME_COUNT);
    for (let index = frameIndex + 1; index < prefetchEnd; index++) loadProxyFrame(index);
  }
  if (image === displayedImage || !isLoaded(image)) return;
  displayedImage = image;
  canvas.width = Math.round(image.naturalWidth * getPixelAspectRatio());
  canvas.height = image.naturalHeight;
  canvas.getContext("2d").drawImage(image, 0, 0, canvas.width, canvas.height);
}

export function seekVideo(time) {
  player.time = clamp(time, 0, videoAnalysis.index.duration);
  for (const listener of timeListeners) listener();
}

export function setVideoPlaying(isPlaying) {
  player.isPlaying = isPlaying;
  getElement("play-video").textContent = isPlaying ? "Pause" : "Play";
}

function resetPlayer() {
  currentVideoKey = videoAnalysis.videoKey;
  displayedImage = null;
  canvas.width = 1; // This clears the canvas.
  seekVideo(project.video.start);
  setVideoPlaying(true);
}

function advancePlayhead(elapsedMs) {
  const [start, end] = getTrimRange();
  const speed = createSpeedCurve()(player.time);
  const time = player.time + (Math.min(elapsedMs, MAX_TIME_STEP_MS) / 1000) * speed;
  seekVideo(time < start || time >= end ? start : time);
}

function handleAnimationFrame(timestamp) {
  if (hasVideoIndex() && !view.isEditingInterval) {
    if (currentVideoKey !== videoAnalysis.videoKey) resetPlayer();
    if (player.isPlaying) advancePlayhead(timestamp - previousTimestamp);
    drawCurrentFrame();
    if (!isPrefetching) prefetchNextInterval();
  }
  previousTimestamp = timestamp;
  requestAnimationFrame(handleAnimationFrame);
}

requestAnimationFrame(handleAnimationFrame);
