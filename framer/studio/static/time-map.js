// What the server reports about the video: the timing of a take, and the intervals with the least confident motion.

import { requestJson, requestStream } from "./api.js";
import { isDragging } from "./drag.js";
import { createPairRequest, getProjectRoute, project, updateView } from "./store.js";
import { formatList } from "./text.js";
import { getTrimRange, hasVideoIndex, videoAnalysis } from "./video-index.js";

const MARKED_GAP_COUNT = 3;
const MAX_MARKED_CONFIDENCE = 0.98;
const RETRY_DELAY_MS = 3000;

/** A value that is fetched again whenever `getKey()` changes. `get()` is null while it is out of date. */
function createQuery(getKey, fetchValue) {
  let requested = { key: null };
  async function refresh() {
    if (!hasVideoIndex() || isDragging() || requested.key === getKey()) return;
    requested.controller?.abort();
    const request = { key: getKey(), controller: new AbortController(), value: null };
    requested = request;
    try {
      request.value = await fetchValue({ signal: request.controller.signal });
    } catch {
      await new Promise((resolve) => setTimeout(resolve, RETRY_DELAY_MS));
      request.key = null;
    }
    if (requested === request) updateView();
  }
  return { refresh, get: () => (requested.key === getKey() ? requested.value : null) };
}

const timeMapQuery = createQuery(
  () => JSON.stringify([videoAnalysis.videoKey, { ...project.video, gaps: Object.keys(project.video.gaps) }]),
  (options) => requestJson(getProjectRoute("time-map"), createPairRequest(), options),
);
const rankingQuery = createQuery(
  () => videoAnalysis.videoKey,
  (options) => requestStream(getProjectRoute("confidence"), createPairRequest(), options),
);

export function refreshVideoQueries() {
  timeMapQuery.refresh();
  rankingQuery.refresh();
}

/** { duration, unused_gaps } of a take of the current state, or null until the server has answered. */
export const getTimeMap = timeMapQuery.get;

/** A sentence about the mended intervals `gaps`, in which a take has no frame. Empty if there are none. */
export function describeUnusedGaps(gaps) {
  if (!gaps?.length) return "";
  const frames = `${gaps.length > 1 ? "frames" : "frame"} ${formatList(gaps.map(String))}`;
  return `Mending has no effect after ${frames}: that is outside the trim, or too fast for in-between frames.`;
}

/** The intervals with the lowest confidence, in time order, among those in the trim range that are not yet mended. */
export function listLowConfidenceGaps() {
  const { times } = videoAnalysis.index;
  const [start, end] = getTrimRange();
  const candidates = (rankingQuery.get() ?? []).filter(([index, confidence]) => {
    const isInRange = times[index] >= start && times[index] < end - 1e-5;
    return confidence < MAX_MARKED_CONFIDENCE && isInRange && !project.video.gaps[index];
  });
  return candidates
    .slice(0, MARKED_GAP_COUNT)
    .map(([index]) => index)
    .sort((a, b) => a - b);
}
