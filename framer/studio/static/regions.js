// Selecting, merging and listing regions. A region (an "object" on the page) is a mask with its own timing curve.

import { requestStream } from "./api.js";
import { appendRegion } from "./controls.js";
import { COLORS, createButton, createHtml, getElement, memoizeRender, replaceChildrenKeepingFocus } from "./dom.js";
import { waitForDragEnd } from "./drag.js";
import { computeMaskUnion, maskContainsPoint } from "./masks.js";
import {
  commitEdit,
  createPairLocator,
  createPairRequest,
  getImageSize,
  getOrCreateSegment,
  getProjectRoute,
  getSegment,
  project,
  trackPendingEdit,
  updateView,
  view,
} from "./store.js";
import { runWithProgress, showToast } from "./toasts.js";
import { generateId } from "./values.js";
import { getRegionColor } from "./viewport.js";

const HISTORY_VERBS = { new: "selecting", add: "adding to", subtract: "taking away from", merge: "merging into" };

// Clicks are processed in order, because a click may hit the region that the previous one creates.
let clickQueue = Promise.resolve();

function getSelectionMode({ shiftKey, altKey }) {
  if (altKey) return "subtract";
  return shiftKey ? "add" : view.selectionMode;
}

/** A click selects the region under it or segments a new one. Shift adds to the selected region, and Alt subtracts. */
export async function selectRegionAt(point, event, paneIndex) {
  if (paneIndex === 1) {
    showToast("Objects are selected in the start image.");
    return;
  }
  const mode = getSelectionMode(event);
  const locatePair = createPairLocator();
  const pendingClick = clickQueue.then(() => processClick(point, mode, locatePair));
  clickQueue = pendingClick.catch(() => {});
  await trackPendingEdit(pendingClick);
}

/** The existing region that a click applies to, if any. */
function findTargetRegion(mode, selectedRegion, hitRegions) {
  if (mode === "add") return selectedRegion;
  if (mode === "subtract" && hitRegions.includes(selectedRegion)) return selectedRegion;
  return hitRegions.at(-1);
}

async function processClick(point, requestedMode, locatePair) {
  const pairIndex = locatePair();
  if (pairIndex === null) return;
  const { regions } = getSegment(pairIndex);
  const selectedRegion = pairIndex === view.pairIndex ? regions[view.regionIndex] : undefined;
  const isHit = await Promise.all(regions.map(({ mask }) => maskContainsPoint(mask, point, getImageSize())));
  const hitRegions = regions.filter((_, index) => isHit[index]);
  const mode = requestedMode === "add" && !selectedRegion ? "new" : requestedMode;
  const targetRegion = findTargetRegion(mode, selectedRegion, hitRegions);

  if (mode === "new" && targetRegion) {
    if (pairIndex === view.pairIndex) updateView({ regionIndex: regions.indexOf(targetRegion) });
  } else if (mode === "subtract" && !targetRegion) {
    showToast("That is not part of an object, so there is nothing to take away.");
  } else {
    const request = { ...createPairRequest(pairIndex), point, mode, mask: targetRegion?.mask };
    const mask = await runWithProgress("Finding the object", (options) =>
      requestStream(getProjectRoute("selection"), request, options),
    );
    await waitForDragEnd();
    commitMask(locatePair(), targetRegion, mask, mode);
  }
}

/** Replace the mask of `targetRegion`, or add a region. The pair or region may have been removed during the request. */
function commitMask(pairIndex, targetRegion, mask, mode) {
  const isRemoved =
    pairIndex === null || (targetRegion && !getSegment(pairIndex).regions.some(({ id }) => id === targetRegion.id));
  if (isRemoved) {
    showToast("The selection was not applied, because its object or its images have been removed.");
    return;
  }
  const segment = getOrCreateSegment(pairIndex);
  const id = targetRegion?.id ?? generateId();
  if (!targetRegion) appendRegion(segment, { id, curve: "linear" });
  const regionIndex = segment.regions.findIndex((region) => region.id === id);
  const { number, curve } = segment.regions[regionIndex];
  segment.regions[regionIndex] = { id, number, curve, mask };
  commitEdit(`${HISTORY_VERBS[mode]} object ${number}`, pairIndex === view.pairIndex ? { regionIndex } : {});
}

async function mergeIntoSelectedRegion(sourceIndex) {
  const locatePair = createPairLocator();
  const [target, source] = [view.regionIndex, sourceIndex].map((index) => getSegment().regions[index]);
  const mask = await computeMaskUnion([target.mask, source.mask]);
  if (locatePair() === null) return;
  const segment = getSegment(locatePair());
  segment.regions = segment.regions.filter(({ id }) => id !== source.id);
  commitMask(locatePair(), target, mask, "merge");
}

export function deleteRegion(regionIndex) {
  const [{ number }] = getSegment().regions.splice(regionIndex, 1);
  commitEdit(`deleting object ${number}`, { regionIndex: null });
}

/** `regionIndex` is null for the row of the whole clip. */
function createRow(regionIndex, label, color, ...extraButtons) {
  const attributes = { "aria-pressed": regionIndex === view.regionIndex, "data-key": regionIndex };
  const selectButton = createButton(label, () => updateView({ regionIndex }), attributes);
  selectButton.style.setProperty("--region-color", color);
  return createHtml("li", {}, selectButton, ...extraButtons);
}

function createRegionRow({ number }, index) {
  const canMerge = view.regionIndex !== null && view.regionIndex !== index;
  const mergeButton =
    canMerge && createButton("Merge", () => mergeIntoSelectedRegion(index), { title: "Merge into the chosen object" });
  const deleteButton = createButton("×", () => deleteRegion(index), { "aria-label": `Delete object ${number}` });
  return createRow(index, `Object ${number}`, getRegionColor(number), mergeButton, deleteButton);
}

export const renderRegionList = memoizeRender(
  () => [view.regionIndex, getSegment().regions.map(({ number }) => number), !project.video],
  () => {
    const clipRow = !project.video && createRow(null, "Whole clip", COLORS[0]);
    const regionRows = getSegment().regions.map(createRegionRow);
    replaceChildrenKeepingFocus(getElement("region-list"), [clipRow, ...regionRows]);
  },
);
