// The entry point: page layout, toolbar, hints, file drops and startup.

import { isAbortError, NO_RESPONSE } from "./api.js";
import { describeUnusedGaps, getTimeMap, refreshVideoQueries } from "./time-map.js";
import { isDeepEqual } from "./values.js";
import "./gestures.js";
import { getElement, isTouchDevice } from "./dom.js";
import { exportDrags, importFiles, openExample } from "./files.js";
import { deleteSelectedItem, selectTool, toggleOnionSkin, zoomIn, zoomOut, zoomToFit } from "./keyboard.js";
import { renderKeyframeStrip } from "./keyframes.js";
import { migrateLegacyProject } from "./migrations.js";
import { refreshPreview } from "./preview.js";
import { openProjectOrLatest } from "./projects.js";
import { renderRegionList } from "./regions.js";
import { reportDisconnection, resetJobsOnProjectChange } from "./render-jobs.js";
import { renderSettings } from "./settings.js";
import {
  addViewListener,
  editHistory,
  getCurrentStep,
  getMedia,
  getMissingMedia,
  getSegment,
  hasCompleteMedia,
  isEditingPair,
  project,
  projectInfo,
  redoEdit,
  undoEdit,
  updateView,
  view,
} from "./store.js";
import { formatError, formatList } from "./text.js";
import { renderTimeline } from "./timeline.js";
import { renderTimingCurve } from "./timing-curve.js";
import { showToast } from "./toasts.js";
import { discardStaleSketch, suggestTrajectories } from "./trajectories.js";
import { hasVideoIndex, loadVideoIndex, retryVideoAnalysis, videoAnalysis } from "./video-index.js";
import { keyboardCursor, renderViewport, sketch } from "./viewport.js";

/** Hint texts by input device and UI state. `mouse` is the fallback. */
const HINTS = {
  mouse: {
    draw: "Draw the way that a thing should go. Or click it in the start image, and then in the end image.",
    example: "The example comes with this path. Drag its points, or draw your own on the bird to replace it.",
    awaitingEndPoint: "Now click where it is in the end image. Esc cancels.",
    trajectorySelected: "Drag a point or the whole path. The pale dots add points; arrow keys nudge.",
    pin: "Click what should stay where it is.",
    select:
      "Click an object in the start image, then shape its timing. Shift-click adds to it, and Alt-click takes away.",
    timing: "Time runs to the right, and distance upwards. Press to add a point; double-click one to remove it.",
    timeline:
      "Drag along the film to scrub, and its ends to trim. Press under it to add a speed point; double-click one to remove it.",
  },
  touch: {
    draw: "Draw the way that a thing should go. Or tap where it starts, and then where it ends.",
    example: "The example comes with this path. Tap it to edit it, or draw your own on the bird to replace it.",
    awaitingEndPoint: "Now tap where it is in the end image.",
    trajectorySelected: "Drag a point or the whole path. The pale dots add points.",
    pin: "Tap what should stay where it is.",
    select: "Tap an object, then shape its timing below.",
    timing: "Time runs to the right, and distance upwards. Touch to add a point; double-tap one to remove it.",
    timeline: "Drag along the film to scrub, and its ends to trim. Touch under it to add a speed point.",
  },
  keyboard: {
    draw: "Arrow keys move the cross, with Shift in strides. Enter starts a path there. Tab goes through the points.",
    awaitingEndPoint:
      "Move the cross to where it is in the end image, or press M for its match. Enter ends the path; Esc cancels.",
    trajectorySelected: "Enter adds a point to bend the path by. Arrow keys move it, Tab goes on, and Esc lets go.",
    pin: "Arrow keys move the cross, and Enter pins what is under it.",
    select: "Arrow keys move the cross. Enter selects; Shift+Enter adds, and Alt+Enter takes away.",
  },
};

const toolButtons = document.querySelectorAll("[data-tool]");
const selectionModeButtons = document.querySelectorAll("[data-selection-mode]");
const fileInput = getElement("files");

function getHintText(uiState) {
  if (keyboardCursor.point && HINTS.keyboard[uiState]) return HINTS.keyboard[uiState];
  if (isTouchDevice() && HINTS.touch[uiState]) return HINTS.touch[uiState];
  return HINTS.mouse[uiState];
}

/** The key of the editor's current hint. */
function getUiState() {
  if (sketch.awaitsEndPoint) return "awaitingEndPoint";
  if (view.tool !== "draw") return view.tool;
  if (view.trajectoryIndex !== null) return "trajectorySelected";
  const hasExampleTrajectory = getSegment().tracks.some((trajectory) => isDeepEqual(trajectory, project.sample));
  return hasExampleTrajectory && !keyboardCursor.point ? "example" : "draw";
}

function getEmptyStateText() {
  const missingNames = [...new Set(getMissingMedia().map(({ name }) => name))];
  if (missingNames.length) {
    const pronoun = missingNames.length > 1 ? "them" : "it";
    return `This project needs ${formatList(missingNames)}. Add ${pronoun} again, and your work comes back.`;
  }
  if (project.video) return videoAnalysis.errorMessage ?? `Reading ${project.video.name}…`;
  if (project.images.length) return "Now add the image to end on.";
  return `${isTouchDevice() ? "Add" : "Drop"} two or more images, or a video to slow down.`;
}

function renderLayout() {
  const isLoaded = project.video ? hasVideoIndex() : hasCompleteMedia();
  const visibilityById = {
    "empty-state": !isLoaded,
    "choose-files": !project.video || getMissingMedia().length > 0,
    "open-example": getMedia().length === 0,
    "retry-analysis": project.video && videoAnalysis.errorMessage,
    editor: isLoaded && isEditingPair(),
    previewer: isLoaded && isEditingPair(),
    "video-viewer": isLoaded && !isEditingPair(),
    "timeline-panel": hasVideoIndex(),
    sidebar: isLoaded,
    "timing-panel": isEditingPair() && (!project.video || getSegment().regions.length > 0),
    "timing-editor": !project.video || view.regionIndex !== null,
    "speed-panel": hasVideoIndex() && !view.isEditingInterval,
    "close-interval": view.isEditingInterval,
    "edit-interval": !view.isEditingInterval,
    "timeline-hint": !view.isEditingInterval,
    "selection-modes": view.tool === "select",
    "draw-options": view.tool !== "select",
    "onion-opacity": view.onionSkin && view.tool !== "select",
  };
  for (const [id, isVisible] of Object.entries(visibilityById)) getElement(id).hidden = !isVisible;
  document.body.classList.toggle("has-video", hasVideoIndex());
  document.title = `${projectInfo.name} – Framer studio`;
  getElement("name").textContent = projectInfo.name;
  getElement("empty-state-text").textContent = getEmptyStateText();
  const [startCaption, endCaption] = getElement("panes").querySelectorAll("figcaption");
  startCaption.textContent = project.video ? `Frame ${view.pairIndex}` : "Start";
  endCaption.textContent = project.video ? `Frame ${view.pairIndex + 1}` : "End";
}

/** `step` is the history step that the button would undo or redo, if there is one. */
function renderHistoryButton(button, verb, step) {
  button.disabled = !step;
  button.title = step ? `${verb} ${step.label}` : verb;
}

function renderToolbar() {
  for (const button of toolButtons) button.ariaPressed = button.dataset.tool === view.tool;
  for (const button of selectionModeButtons) button.ariaPressed = button.dataset.selectionMode === view.selectionMode;
  getElement("toggle-onion-skin").ariaPressed = view.onionSkin;
  getElement("toggle-snap").ariaPressed = view.snap;
  getElement("export-drags").disabled = !hasCompleteMedia();
  getElement("delete-selection").disabled = view.trajectoryIndex === null && view.regionIndex === null;
  renderHistoryButton(getElement("undo"), "Undo", editHistory.index > 0 ? getCurrentStep() : null);
  renderHistoryButton(getElement("redo"), "Redo", editHistory.steps[editHistory.index + 1]);
}

function renderHints() {
  getElement("editor-hint").textContent = getHintText(getUiState());
  const isUnusedGap = view.isEditingInterval && hasVideoIndex() && getTimeMap()?.unused_gaps.includes(view.pairIndex);
  getElement("editor-warning").textContent = isUnusedGap ? describeUnusedGaps([view.pairIndex]) : "";
  getElement("timing-hint").textContent = getHintText("timing");
  getElement("timeline-hint").textContent = getHintText("timeline");
}

function handleDeleteClick() {
  deleteSelectedItem();
  // The button is now disabled and cannot keep the focus.
  if (view.trajectoryIndex === null) getElement("start").focus({ preventScroll: true });
}

function handleDragEvent(event) {
  event.preventDefault();
  const { type, dataTransfer } = event;
  document.body.classList.toggle("drag-over", type === "dragover" && dataTransfer.types.includes("Files"));
  if (type === "drop" && dataTransfer.files.length) importFiles([...dataTransfer.files]);
}

function handleUnhandledRejection(event) {
  const error = event.reason;
  // Cancellations and server errors are expected, so they are not logged as uncaught exceptions.
  if (isAbortError(error) || "status" in error) event.preventDefault();
  if (error.status === NO_RESPONSE) reportDisconnection();
  if (!isAbortError(error)) showToast(formatError(error), { isError: true });
}

/** Click handlers by element id. */
const BUTTON_ACTIONS = {
  "add-files": () => fileInput.click(),
  "choose-files": () => fileInput.click(),
  "export-drags": exportDrags,
  "open-example": openExample,
  "retry-analysis": retryVideoAnalysis,
  "suggest-trajectories": suggestTrajectories,
  undo: undoEdit,
  redo: redoEdit,
  "delete-selection": handleDeleteClick,
  "toggle-snap": () => updateView({ snap: !view.snap }),
  "toggle-onion-skin": toggleOnionSkin,
  "zoom-in": zoomIn,
  "zoom-out": zoomOut,
  "zoom-fit": zoomToFit,
};
for (const [id, action] of Object.entries(BUTTON_ACTIONS)) getElement(id).onclick = () => action();
for (const button of toolButtons) button.onclick = () => selectTool(button.dataset.tool);
for (const button of selectionModeButtons) {
  button.onclick = () => updateView({ selectionMode: button.dataset.selectionMode });
}
for (const button of document.querySelectorAll("dialog .close")) {
  button.onclick = () => button.closest("dialog").close();
}
getElement("onion-opacity").oninput = renderViewport;
fileInput.onchange = () => {
  importFiles([...fileInput.files]);
  fileInput.value = "";
};
for (const type of ["dragover", "dragleave", "drop"]) document.addEventListener(type, handleDragEvent);
window.onunhandledrejection = handleUnhandledRejection;

// The layout comes before the renderers that measure their elements.
const VIEW_LISTENERS = [
  discardStaleSketch,
  loadVideoIndex,
  refreshVideoQueries,
  renderLayout,
  renderToolbar,
  renderHints,
  renderSettings,
  renderKeyframeStrip,
  renderViewport,
  renderRegionList,
  renderTimingCurve,
  renderTimeline,
  refreshPreview,
  resetJobsOnProjectChange,
];
for (const listener of VIEW_LISTENERS) addViewListener(listener);

const openProjectFromUrl = () => openProjectOrLatest(location.hash.slice(1));

async function startApp() {
  const hasProject = (await migrateLegacyProject()) || (await openProjectFromUrl());
  if (!hasProject) await openExample();
  window.onhashchange = openProjectFromUrl;
  document.body.dataset.ready = "";
}

startApp();
