// The frame index of the project's video, and the time mapping that its speed curve defines.

import { isAbortError, requestStream } from "./api.js";
import { clamp, createPchip } from "./curves.js";
import { createPairRequest, getProjectRoute, getProxyUrl, hasCompleteMedia, project, updateView } from "./store.js";
import { formatError } from "./text.js";
import { runWithProgress, showToast } from "./toasts.js";

const TIME_EPSILON = 1e-6; // seconds

/**
 * `videoKey` identifies the video that was requested. `index` is null until the server has analyzed it, and then
 * { times, cuts, rate, duration, cutShort, pixelAspectRatio }: see `analyze_video` in framer/studio/video_index.py.
 */
export const videoAnalysis = { videoKey: null, index: null, errorMessage: null };

const getVideoKey = () => (project.video && hasCompleteMedia() ? getProxyUrl(0) : null);

export function hasVideoIndex() {
  return videoAnalysis.index !== null && getVideoKey() !== null && videoAnalysis.videoKey === getVideoKey();
}

/** The width of a pixel divided by its height. */
export const getPixelAspectRatio = () => (hasVideoIndex() ? videoAnalysis.index.pixelAspectRatio : 1);

/** Request the index, unless it has been requested for the current video already. */
export async function loadVideoIndex() {
  const videoKey = getVideoKey();
  if (videoKey === videoAnalysis.videoKey) return;
  Object.assign(videoAnalysis, { videoKey, index: null, errorMessage: null });
  if (!videoKey) return;

  const { name } = project.video;
  let index = null;
  let errorMessage = null;
  try {
    index = await runWithProgress(`Reading ${name}`, (options) =>
      requestStream(getProjectRoute("footage"), createPairRequest(), options),
    );
  } catch (error) {
    errorMessage = isAbortError(error) ? `${name} has not been read yet.` : formatError(error);
  }
  if (videoAnalysis.videoKey !== videoKey) return;
  Object.assign(videoAnalysis, { index, errorMessage });
  if (index?.cutShort) {
    const seconds = index.duration.toFixed(1);
    showToast(`${name} is truncated: it ends after ${seconds} s. Copy it again to get the rest.`, { isError: true });
  }
  updateView();
}

export function retryVideoAnalysis() {
  videoAnalysis.videoKey = null;
  updateView();
}

/** The [in point, out point] in seconds. */
export const getTrimRange = () => [project.video.start, project.video.end ?? videoAnalysis.index.duration];

/** The index of the frame that is displayed at `time`, by binary search. */
export function findFrameIndex(time) {
  const { times } = videoAnalysis.index;
  let low = 0;
  let high = times.length - 1;
  while (low < high) {
    const middle = Math.ceil((low + high) / 2);
    if (times[middle] <= time + TIME_EPSILON) low = middle;
    else high = middle - 1;
  }
  return low;
}

/** A function from source time to playback speed. It is constant before the first knot and after the last. */
export function createSpeedCurve() {
  const knots = project.video.speed;
  if (knots.length === 1) return () => knots[0][1];
  const curve = createPchip(knots);
  return (time) => curve(clamp(time, knots[0][0], knots.at(-1)[0]));
}
