// The client-side store: the open project's state, its undo history and the view state.
//
// A "pair" is two consecutive keyframes or video frames, identified by the index of the first. A "segment" holds the
// motion controls of one pair, as in a drags file: `tracks` (the control points of its trajectories) and `regions`.

import { session } from "./api.js";
import { createEmptySegment, getSegments } from "./controls.js";
import { clamp } from "./curves.js";
import { cancelDrag } from "./drag.js";
import { dismissErrorToast, removeToastAction, showToast } from "./toasts.js";
import { generateId, isDeepEqual } from "./values.js";

const COALESCE_WINDOW_MS = 1000;
const MAX_LABEL_LENGTH = 120; // A label may contain a file name, and the server limits its length.
const NARROW_SCREEN_WIDTH = 600; // CSS pixels

const isEmptySegment = (segment) => !segment?.tracks.length && !segment?.regions.length;
export const createEmptyState = () => ({
  images: [],
  segments: [], // segments[i] belongs to the pair that starts at images[i]. The last is used only by a loop.
  detached: [], // see controls.js
  ease: "linear",
  video: null,
  settings: { frames: 24, fps: 16, loop: false, model: session.models[0].name, options: {} },
  sample: null, // the example project's own trajectory
});

const INITIAL_VIEW = {
  tool: "draw",
  selectionMode: "new",
  pairIndex: 0,
  trajectoryIndex: null,
  pointIndex: null,
  regionIndex: null,
  isEditingInterval: false, // whether two frames of the video are open in the editor
  knotIndex: 0, // on the speed curve
};

/** The state that is saved and undone. framer/studio/state.py defines its schema. */
export const project = createEmptyState();
export const projectInfo = { id: null, name: "", missingFiles: new Set() };
/** Each step is a snapshot { id, label, state }. The steps after `index` have been undone. */
export const editHistory = { steps: [{ state: createEmptyState() }], index: 0 };
/** UI state that is not saved. A phone has room for only one pane, so it starts with the onion skin on. */
export const view = { snap: true, onionSkin: innerWidth < NARROW_SCREEN_WIDTH, ...INITIAL_VIEW };

const viewListeners = [];
const historyListeners = [];
const pendingEdits = new Set();
let lastCoalescedCommit = {};

export const getCurrentStep = () => editHistory.steps[editHistory.index];
export const getMedia = () => (project.video ? [project.video] : project.images);
export const getMissingMedia = () => getMedia().filter(({ file }) => projectInfo.missingFiles.has(file));
/** The [width, height] that trajectory coordinates refer to. */
export const getImageSize = () => [getMedia()[0].width, getMedia()[0].height];

/** Whether the project has a video or at least two images, and none of its files is missing. */
export function hasCompleteMedia() {
  return !getMissingMedia().length && (project.video !== null || project.images.length >= 2);
}

/** Whether a pair is open in the editor panes. */
export const isEditingPair = () => hasCompleteMedia() && (!project.video || view.isEditingInterval);

/** The number of pairs of images, including the one that closes a loop. */
export function getPairCount() {
  const imageCount = project.images.length;
  if (imageCount < 2) return 0;
  return project.settings.loop ? imageCount : imageCount - 1;
}

export const getSegment = (pairIndex = view.pairIndex) => getSegments(project)[pairIndex] ?? createEmptySegment();
export const getSelectedTrajectory = () => getSegment().tracks[view.trajectoryIndex];

/** The segment, for mutation. A video stores segments only for the intervals that have been edited. */
export function getOrCreateSegment(pairIndex = view.pairIndex) {
  const segments = getSegments(project);
  segments[pairIndex] ??= createEmptySegment();
  return segments[pairIndex];
}

export const getProjectRoute = (path) => `projects/${projectInfo.id}/${path}`;
/** The request body of the editing routes. */
export const createPairRequest = (pairIndex = view.pairIndex) => ({ state: project, pair_index: pairIndex });
/** The URL of a video frame's low-resolution proxy. */
export const getProxyUrl = (frameIndex) => `api/${getProjectRoute(`frames/${project.video.file}/${frameIndex}`)}`;

/** The URL of a keyframe or video frame at display resolution. Keyframe indices wrap around. */
export function getImageUrl(index) {
  if (project.video) return `${getProxyUrl(index)}?exact=1`;
  const referenceFile = project.images[0].file;
  const { file } = project.images[index % project.images.length];
  return `api/${getProjectRoute(`images/${referenceFile}/${file}`)}`;
}

/** A key that identifies a pair's images and the coordinate system of its trajectories. */
export function getPairKey(pairIndex = view.pairIndex) {
  return hasCompleteMedia() ? `${getImageUrl(pairIndex)} ${getImageUrl(pairIndex + 1)}` : null;
}

/**
 * For asynchronous edits, during which the images may be reordered: returns a function that gives the new index of
 * the current pair, or null if the pair no longer exists.
 */
export function createPairLocator() {
  const originalIndex = view.pairIndex;
  const key = getPairKey();
  return () => {
    const candidates = [originalIndex, ...Array(getPairCount()).keys()];
    return candidates.find((pairIndex) => getPairKey(pairIndex) === key) ?? null;
  };
}

export const addViewListener = (listener) => viewListeners.push(listener);
export const addHistoryListener = (listener) => historyListeners.push(listener);

function notifyListeners(listeners) {
  for (const listener of listeners) listener();
}

/** Apply `viewChanges`, clear selections that no longer exist, and render. Also call it after mutating `project`. */
export function updateView(viewChanges = {}) {
  const changesPair = (viewChanges.pairIndex ?? view.pairIndex) !== view.pairIndex;
  if (changesPair) Object.assign(view, { trajectoryIndex: null, pointIndex: null, regionIndex: null });
  Object.assign(view, viewChanges);
  if (!project.video) view.pairIndex = clamp(view.pairIndex, 0, Math.max(0, getPairCount() - 1));
  if (!getSelectedTrajectory()) view.trajectoryIndex = null;
  if (!getSelectedTrajectory()?.[view.pointIndex]) view.pointIndex = null;
  if (!getSegment().regions[view.regionIndex]) view.regionIndex = null;
  if (!project.video?.speed[view.knotIndex]) view.knotIndex = 0;
  notifyListeners(viewListeners);
}

function canCoalesce(label) {
  const { step, time } = lastCoalescedCommit;
  return step === getCurrentStep() && step.label === label && Date.now() - time < COALESCE_WINDOW_MS;
}

/**
 * Record the changes to `project` as one history step, and update the view. `label` completes "Undid …".
 * `amend` replaces the current step. `coalesce` does so if that step has the same label and is recent (key repeat).
 * Returns false if nothing has changed, in which case no step is added.
 */
export function commitEdit(label, viewChanges, { coalesce = false, amend = false } = {}) {
  for (const [pairIndex, segment] of Object.entries(project.video?.gaps ?? {})) {
    if (isEmptySegment(segment)) delete project.video.gaps[pairIndex];
  }
  const hasChanged = !isDeepEqual(project, getCurrentStep().state);
  if (hasChanged) {
    const replacesCurrentStep = amend || (coalesce && canCoalesce(label));
    const previousSteps = editHistory.steps.slice(0, replacesCurrentStep ? editHistory.index : editHistory.index + 1);
    const shortLabel = [...label].slice(0, MAX_LABEL_LENGTH).join("");
    const step = { id: generateId(), label: shortLabel, state: structuredClone(project) };
    editHistory.steps = [...previousSteps, step].slice(-session.limits.steps);
    editHistory.index = editHistory.steps.length - 1;
    removeToastAction("Undo"); // It referred to the previous step.
    dismissErrorToast(); // It was about the previous state.
    lastCoalescedCommit = coalesce ? { step, time: Date.now() } : {};
    notifyListeners(historyListeners);
  }
  updateView(viewChanges);
  return hasChanged;
}

/** Register an edit that is committed when `promise` settles. A render waits for it. Returns `promise`. */
export function trackPendingEdit(promise) {
  const settled = promise.catch(() => {}).then(() => pendingEdits.delete(settled));
  pendingEdits.add(settled);
  return promise;
}

export const waitForPendingEdits = () => Promise.all(pendingEdits);

/** Discard the uncommitted changes to `project`. */
export function revertEdit(viewChanges) {
  Object.assign(project, structuredClone(getCurrentStep().state));
  updateView(viewChanges);
}

/** The view changes that keep the same path and object selected when `project` is replaced by `state`. */
function getViewOfSelection(state) {
  const oldSegment = getSegment();
  const newSegment = getSegments(state)[view.pairIndex] ?? createEmptySegment();
  // An index of -1 selects nothing.
  return {
    trajectoryIndex: newSegment.track_ids.indexOf(oldSegment.track_ids[view.trajectoryIndex]),
    regionIndex: newSegment.regions.findIndex(({ id }) => id === oldSegment.regions[view.regionIndex]?.id),
  };
}

/** Call this after `editHistory` has been replaced, with the server's project if it has been loaded from that. */
export function showReplacedHistory(storedProject) {
  const isOtherProject = storedProject && storedProject.id !== projectInfo.id;
  const viewChanges = isOtherProject ? INITIAL_VIEW : getViewOfSelection(getCurrentStep().state);
  if (storedProject) {
    const { id, name, missing } = storedProject;
    Object.assign(projectInfo, { id, name, missingFiles: new Set(missing) });
  }
  Object.assign(project, structuredClone(getCurrentStep().state));
  cancelDrag();
  removeToastAction("Undo");
  updateView(viewChanges);
}

function findChangedKey(before = [], after = []) {
  return Object.keys({ ...before, ...after }).find((key) => !isDeepEqual(before[key], after[key]));
}

/** The index of the first item that was added or modified; null if an item was removed or none changed. */
function findChangedIndex(before = [], after = []) {
  const key = findChangedKey(before, after);
  return key === undefined || after.length < before.length ? null : Number(key);
}

/** The view changes that reveal the difference between two states. */
function getViewOfChange(oldState, newState) {
  const oldSegments = getSegments(oldState);
  const newSegments = getSegments(newState);
  const hasSameImages = isDeepEqual(oldState.images, newState.images);
  const key = hasSameImages ? findChangedKey(oldSegments, newSegments) : undefined;
  if (key === undefined) {
    const isEditingInterval = view.isEditingInterval && isDeepEqual(oldState.video, newState.video);
    return { trajectoryIndex: null, regionIndex: null, isEditingInterval };
  }
  return {
    pairIndex: Number(key),
    trajectoryIndex: findChangedIndex(oldSegments[key]?.tracks, newSegments[key]?.tracks),
    pointIndex: null,
    regionIndex: findChangedIndex(oldSegments[key]?.regions, newSegments[key]?.regions),
    isEditingInterval: newState.video !== null,
  };
}

function stepHistory(offset) {
  if (cancelDrag()) return; // The edit to undo is the one in progress.
  const oldStep = getCurrentStep();
  const newStep = editHistory.steps[editHistory.index + offset];
  if (!newStep) return;
  editHistory.index += offset;
  notifyListeners(historyListeners);
  revertEdit(getViewOfChange(oldStep.state, newStep.state));
  showToast(offset < 0 ? `Undid ${oldStep.label}.` : `Redid ${newStep.label}.`);
}

export const undoEdit = () => stepHistory(-1);
export const redoEdit = () => stepHistory(1);
