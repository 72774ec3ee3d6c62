// The looping preview, in two qualities. Each edit immediately requests a "quick" preview: a few small frames of the
// current pair. A debounced "fine" preview of the whole clip follows. At most one request is in flight.

import { isAbortError, requestStream } from "./api.js";
import { getSegments } from "./controls.js";
import { getElement } from "./dom.js";
import {
  createPairRequest,
  getImageSize,
  getImageUrl,
  getPairCount,
  getPairKey,
  getProjectRoute,
  getSegment,
  isEditingPair,
  project,
} from "./store.js";
import { formatError } from "./text.js";
import { getPixelAspectRatio } from "./video-index.js";

const DEBOUNCE_MS = 150;
const RETRY_DELAYS_MS = [1000, 2000, 5000, 15_000]; // by the number of consecutive failures
const END_HOLD_SECONDS = 0.4;
const VIDEO_INTERVAL_SECONDS = 1.5; // the playback duration of one interval of a video
const STATUS_LABELS = {
  waiting: "Updating…",
  quick: "Draft",
  half: "Filling in…",
  fine: "Full quality",
  failed: "Failed",
};

const canvas = getElement("preview");
const timeSlider = getElement("preview-time");
const playButton = getElement("play-preview");

// Request state. The cache keys of a preview are { quick, fine }; see `computeCacheKeys`.
let requiredKeys = {};
let displayedKeys = { pair: null, quick: null, fine: null };
let activeRequest = null; // { quality, keys, pairKey, controller }
let requestTimer = null;
let failureCount = 0;
let lastEditTime = 0;
let isPointerDown = false;

// Playback state.
let frames = [];
let displayedPairCount = 1;
let displayedFrame = null;
let isPlaying = true;
let playbackPosition = 0; // in [0, 1] over the frames, and above 1 while the last frame is held
let previousTimestamp = 0;

/** For each quality, a string of all the state that its frames depend on. */
function computeCacheKeys() {
  const { frames: frameCount, loop, model, options } = project.settings;
  const quick = JSON.stringify([getPairKey(), getSegment(), project.ease]);
  const imageUrls = project.images.map((_, index) => getImageUrl(index));
  const clipState = project.video ? quick : [imageUrls, getSegments(project), project.ease, frameCount, loop];
  return { quick, fine: JSON.stringify([clipState, model === "flow" && options]) };
}

/** A quick preview of an earlier edit of the same pair is still worth showing, for example during a drag. */
function isObsolete({ quality, keys, pairKey }) {
  return quality === "fine" ? keys.fine !== requiredKeys.fine : pairKey !== getPairKey();
}

export function refreshPreview() {
  const keys = isEditingPair() ? computeCacheKeys() : {};
  if (keys.quick === requiredKeys.quick && keys.fine === requiredKeys.fine) return;
  requiredKeys = keys;
  failureCount = 0;
  lastEditTime = performance.now();
  if (activeRequest && isObsolete(activeRequest)) activeRequest.controller.abort();
  const showsOtherImages = displayedKeys.fine !== keys.fine && displayedKeys.pair !== getPairKey();
  if (showsOtherImages) {
    setFrames([], {});
    setPlaying(true);
  }
  scheduleRequest();
}

/** Retry a failed preview now, instead of after its delay. */
export function retryPreview() {
  failureCount = 0;
  scheduleRequest();
}

function setStatus(state, errorMessage = "") {
  getElement("previewer").dataset.state = state;
  getElement("preview-status").textContent = STATUS_LABELS[state];
  getElement("preview-error").textContent = errorMessage;
  getElement("preview-error").hidden = !errorMessage;
}

function scheduleRequest() {
  clearTimeout(requestTimer);
  if (!isEditingPair()) return;
  if (displayedKeys.fine === requiredKeys.fine) {
    setStatus("fine");
    return;
  }
  const hasQuickPreview = displayedKeys.quick === requiredKeys.quick;
  if (!failureCount) setStatus(hasQuickPreview ? "quick" : "waiting");
  if (activeRequest) return;

  const quality = hasQuickPreview ? "fine" : "quick";
  if (failureCount) {
    const delay = RETRY_DELAYS_MS[Math.min(failureCount, RETRY_DELAYS_MS.length) - 1];
    requestTimer = setTimeout(fetchPreview, delay, quality);
  } else if (quality === "quick") {
    fetchPreview(quality);
  } else if (!isPointerDown) {
    requestTimer = setTimeout(fetchPreview, lastEditTime + DEBOUNCE_MS - performance.now(), quality);
  }
}

function decodeFrame(base64) {
  const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  return createImageBitmap(new Blob([bytes]));
}

/** The longer side of the displayed preview in device pixels. */
function getDisplaySize() {
  const [width, height] = getImageSize();
  const scale = Math.min(canvas.clientWidth / width, canvas.clientHeight / height);
  return Math.round(scale * Math.max(width, height) * devicePixelRatio);
}

async function fetchPreview(quality) {
  const keys = requiredKeys;
  const request = { quality, keys, pairKey: getPairKey(), controller: new AbortController() };
  const pairCount = quality === "fine" && !project.video ? getPairCount() : 1;
  activeRequest = request;

  // `stage` is "quick", "fine", or "half" for every other frame of the fine preview.
  async function displayFrames(encodedFrames, stage) {
    const decodedFrames = await Promise.all(encodedFrames.map(decodeFrame));
    if (isObsolete(request)) return;
    setFrames(decodedFrames, { pair: request.pairKey, quick: keys.quick, fine: stage === "fine" ? keys.fine : null });
    displayedPairCount = pairCount;
    failureCount = 0;
    // scripts/measure_studio.py times this event.
    if (keys[quality] === requiredKeys[quality]) canvas.dispatchEvent(new CustomEvent("refreshed", { detail: stage }));
  }

  let pendingHalfStage;
  function onProgress({ partial_result: partialResult }) {
    if (!partialResult) return;
    pendingHalfStage = displayFrames(partialResult, "half").then(() => {
      if (keys === requiredKeys) setStatus("half");
    });
  }

  try {
    const route = getProjectRoute(`preview/${quality}?display_size=${getDisplaySize()}`);
    const { signal } = request.controller;
    const encodedFrames = await requestStream(route, createPairRequest(), { signal, onProgress });
    await pendingHalfStage;
    await displayFrames(encodedFrames, quality);
  } catch (error) {
    if (!isAbortError(error) && keys === requiredKeys) {
      failureCount += 1;
      setStatus("failed", `The preview is out of date. ${formatError(error)} Trying again…`);
    }
  }
  activeRequest = null;
  scheduleRequest();
}

function setFrames(newFrames, keys) {
  for (const frame of frames) frame.close();
  frames = newFrames;
  displayedKeys = keys;
  canvas.width = frames[0] ? Math.round(frames[0].width * getPixelAspectRatio()) : 1;
  canvas.height = frames[0]?.height ?? 1;
  drawCurrentFrame();
}

function drawCurrentFrame() {
  const frame = frames[Math.round(Math.min(playbackPosition, 1) * (frames.length - 1))];
  if (!frame || frame === displayedFrame) return;
  displayedFrame = frame;
  canvas.getContext("2d").drawImage(frame, 0, 0, canvas.width, canvas.height);
  timeSlider.value = playbackPosition;
}

function handleAnimationFrame(timestamp) {
  if (isPlaying && isEditingPair() && !failureCount) {
    const { frames: frameCount, fps, loop } = project.settings;
    const duration = project.video ? VIDEO_INTERVAL_SECONDS : (displayedPairCount * (frameCount - 1)) / fps;
    const isSeamlessLoop = loop && displayedPairCount === getPairCount();
    const period = isSeamlessLoop ? 1 : 1 + END_HOLD_SECONDS / duration;
    const elapsedSeconds = (timestamp - previousTimestamp) / 1000;
    playbackPosition = (playbackPosition + elapsedSeconds / duration) % period;
    drawCurrentFrame();
  }
  previousTimestamp = timestamp;
  requestAnimationFrame(handleAnimationFrame);
}

function setPlaying(shouldPlay) {
  isPlaying = shouldPlay;
  playButton.textContent = isPlaying ? "Pause" : "Play";
}

export const togglePreviewPlayback = () => setPlaying(!isPlaying);

/** A press starts an edit. Abort the fine preview now, so that the server is free when the quick one is requested. */
function handlePointerDown() {
  isPointerDown = true;
  if (activeRequest?.quality === "fine") activeRequest.controller.abort();
  else scheduleRequest();
}

function handlePointerUp() {
  if (!isPointerDown) return;
  isPointerDown = false;
  const isForIntermediateState = activeRequest && activeRequest.keys.quick !== requiredKeys.quick;
  if (isForIntermediateState) activeRequest.controller.abort();
  scheduleRequest();
}

getElement("panes").addEventListener("pointerdown", handlePointerDown, { capture: true });
getElement("timing-curve").addEventListener("pointerdown", handlePointerDown, { capture: true });
document.addEventListener("pointerup", handlePointerUp);
document.addEventListener("pointercancel", handlePointerUp);
playButton.onclick = togglePreviewPlayback;
timeSlider.oninput = () => {
  playbackPosition = Number(timeSlider.value);
  setPlaying(false);
  drawCurrentFrame();
};
requestAnimationFrame(handleAnimationFrame);
