// Render jobs ("takes" on the page): starting them, polling their progress, and their cards.

import { HTTP_NOT_FOUND, NO_RESPONSE, requestJson, session } from "./api.js";
import { saveProject } from "./autosave.js";
import { openComparison } from "./compare.js";
import { normalizeState } from "./controls.js";
import { clamp } from "./curves.js";
import {
  createButton,
  createHtml,
  createMenuButton,
  getElement,
  promptForName,
  replaceChildrenKeepingFocus,
} from "./dom.js";
import { reloadFailedMedia } from "./media-retry.js";
import { retryPreview } from "./preview.js";
import { closeDeletedProject } from "./projects.js";
import { commitEdit, getProjectRoute, project, projectInfo, undoEdit, updateView } from "./store.js";
import { capitalize, ensurePeriod } from "./text.js";
import { describeUnusedGaps } from "./time-map.js";
import { openInterval } from "./timeline.js";
import { dismissErrorToast, setProgress, showToast } from "./toasts.js";
import { hasVideoIndex, retryVideoAnalysis, videoAnalysis } from "./video-index.js";

const FORMAT_LABELS = { mp4: "MP4", gif: "GIF", zip: "PNGs" };
const ACTIVE_POLL_INTERVAL_MS = 400;
const IDLE_POLL_INTERVAL_MS = 2000;

const jobList = getElement("render-jobs");
const cards = new Map(); // by job id
let jobs = [];
let polledProjectId = null;
let pollTimer = null;
let latestPollId = 0;
let isDisconnected = false;

const getJobRoute = (job) => getProjectRoute(`takes/${job.id}`);
const patchJob = (job, changes) => requestJson(getJobRoute(job), changes, { method: "PATCH" });
const fetchJobState = (job) => requestJson(getJobRoute(job));
// Job ids are reused after deletion, so the start time serves as a cache buster.
const getFileUrl = (job, format) => `api/${getJobRoute(job)}/${format}?${job.started}`;
const getCurrentName = (job) => jobs.find(({ id }) => id === job.id).name;
const scrollToCard = (card) => card?.scrollIntoView({ behavior: "smooth", block: "nearest" });

function getFinishedJobs() {
  return jobs.filter(({ status }) => status === "done").map((job) => ({ ...job, videoUrl: getFileUrl(job, "play") }));
}

export async function startRenderJob(state = project) {
  const { id } = await requestJson(getProjectRoute("takes"), state);
  dismissErrorToast();
  await pollStatus();
  scrollToCard(cards.get(id));
}

/** Record that a request got no response. The next successful poll then clears the errors that this has caused. */
export function reportDisconnection() {
  isDisconnected = true;
  renderCards();
}

function handleReconnection() {
  isDisconnected = false;
  dismissErrorToast();
  retryPreview();
  if (videoAnalysis.errorMessage) retryVideoAnalysis();
  else updateView();
}

/** Fetch the jobs and the project's name and revision, then schedule the next poll, even after a failure. */
async function pollStatus() {
  latestPollId += 1;
  const pollId = latestPollId;
  const projectId = projectInfo.id;
  clearTimeout(pollTimer);
  try {
    const status = await requestJson(getProjectRoute("status"));
    if (pollId !== latestPollId) return;
    const wasRenamed = status.name !== projectInfo.name;
    projectInfo.name = status.name;
    jobs = status.jobs;
    if (wasRenamed) updateView();
    reloadFailedMedia(isDisconnected);
    if (isDisconnected) handleReconnection();
    renderCards();
    await saveProject(status.revision);
  } catch (error) {
    const isCurrent = pollId === latestPollId && projectId === projectInfo.id;
    if (error.status === NO_RESPONSE && isCurrent) reportDisconnection();
    if (error.status === HTTP_NOT_FOUND && isCurrent && !getElement("project-dialog").open) {
      const { name } = projectInfo;
      await closeDeletedProject();
      showToast(`${name} was deleted in another tab.`);
    }
  } finally {
    if (pollId === latestPollId) {
      const hasActiveJob = jobs.some(({ status }) => status === "unfinished");
      pollTimer = setTimeout(pollStatus, hasActiveJob ? ACTIVE_POLL_INTERVAL_MS : IDLE_POLL_INTERVAL_MS);
    }
  }
}

/** Clear the cards and restart polling if another project has been opened. */
export function resetJobsOnProjectChange() {
  if (polledProjectId === projectInfo.id) return;
  polledProjectId = projectInfo.id;
  jobs = [];
  cards.clear();
  jobList.replaceChildren();
  renderCards();
  pollStatus();
}

function renderCards() {
  for (const [id, card] of cards) {
    if (card.dataset.status === "deleted" || jobs.some((job) => job.id === id)) continue;
    cards.delete(id);
    card.remove();
  }
  for (const job of jobs) renderCard(job);
  const canCompare = getFinishedJobs().length >= 2;
  getElement("render-job-panel").hidden = !cards.size;
  getElement("play-all").hidden = !canCompare;
  getElement("open-comparison").hidden = !canCompare;
}

function getOrCreateCard(job) {
  if (!cards.has(job.id)) {
    cards.set(job.id, createHtml("li", { tabindex: -1 }));
    jobList.prepend(cards.get(job.id));
  }
  return cards.get(job.id);
}

function getStatusText({ status, message, note, unused_gaps: unusedGaps }) {
  if (status === "unfinished") return isDisconnected ? "The studio server is not responding." : capitalize(message);
  if (status === "cancelled") return "Cancelled.";
  return `${note && capitalize(ensurePeriod(note))} ${describeUnusedGaps(unusedGaps)}`.trim();
}

function renderCard(job) {
  const card = getOrCreateCard(job);
  if (card.dataset.status === "deleted") return;
  // The contents are rebuilt only when the status changes, so that polling does not restart the video.
  if (card.dataset.status !== job.status) {
    replaceChildrenKeepingFocus(card, [
      createHtml("p", {}, createHtml("b"), " ", createHtml("span", { class: "muted" }, job.description)),
      job.status === "done" && createVideo(job),
      job.status === "done" && job.video && createFrameControls(job, card),
      job.status === "unfinished" && createHtml("progress"),
      createHtml("p", { class: "status-text" }),
      createHtml("div", { class: "toolbar" }, ...createCardActions(job)),
    ]);
    if (card.dataset.status === "unfinished") notifyIfOffscreen(job, card);
    card.dataset.status = job.status;
  }
  card.querySelector("b").textContent = job.name;
  card.querySelector(".status-text").textContent = getStatusText(job);
  for (const link of card.querySelectorAll("a")) {
    link.download = `${projectInfo.name} - ${job.name}.${link.dataset.format}`;
  }
  if (job.status !== "unfinished") return;
  card.querySelector("progress").hidden = isDisconnected;
  setProgress(card.querySelector("progress"), job.fraction);
}

function notifyIfOffscreen({ name, status }, card) {
  const outcome = { done: "is ready", failed: "failed" }[status];
  if (outcome && card.getBoundingClientRect().bottom > innerHeight) {
    showToast(`${name} ${outcome}.`, { actions: { Show: () => scrollToCard(card) } });
  }
}

function createVideo(job) {
  const attributes = { src: getFileUrl(job, "play"), controls: "", autoplay: "", loop: "", playsinline: "" };
  const video = createHtml("video", attributes);
  video.muted = true;
  return video;
}

/** The buttons that step through the frames of a video's take, and open the interval that the displayed frame is in. */
function createFrameControls(job, card) {
  function pauseVideo() {
    const video = card.querySelector("video");
    video.pause();
    return video;
  }

  function stepFrames(offset) {
    const video = pauseVideo();
    const rate = job.video.fps ?? videoAnalysis.index?.rate;
    if (!rate || !video.duration) return;
    // The middle of a frame is unambiguous.
    const time = (Math.floor(video.currentTime * rate) + offset + 0.5) / rate;
    video.currentTime = clamp(time, 0, video.duration - 0.5 / rate);
  }

  async function openDisplayedInterval() {
    const frameIndex = await requestJson(`${getJobRoute(job)}/gap?time=${pauseVideo().currentTime}`);
    if (!hasVideoIndex() || project.video.file !== job.video.file) {
      throw new Error("this take is of another video: press Edit to bring that back");
    }
    openInterval(frameIndex);
    scrollTo({ top: 0, behavior: "smooth" });
  }

  const createStepButton = (text, label, offset) =>
    createHtml("button", { "aria-label": label, title: label, onclick: () => stepFrames(offset) }, text);
  const stepButtons = [createStepButton("‹", "Step back", -1), createStepButton("›", "Step forward", 1)];
  const mendButton = createButton("Mend this moment", openDisplayedInterval, { title: "Open the gap that is showing" });
  return createHtml(
    "div",
    { class: "toolbar frame-controls" },
    createHtml("div", { class: "group" }, ...stepButtons),
    mendButton,
  );
}

function createCardActions(job) {
  if (job.status === "unfinished") return [createButton("Cancel", () => cancelJob(job))];
  const deleteButton = createButton("Delete", () => deleteJob(job));
  if (job.status !== "done") return [createButton("Try again", () => retryJob(job)), deleteButton];
  const downloadLinks = job.downloads.map((format) =>
    createHtml("a", { class: "button", href: getFileUrl(job, format), "data-format": format }, FORMAT_LABELS[format]),
  );
  return [
    ...downloadLinks,
    createHtml("span", { class: "spacer" }),
    createButton("Edit", () => restoreJobState(job), { title: "Bring back its images, paths and settings" }),
    deleteButton,
    createMenuButton(`More for ${job.name}`, { Rename: () => renameJob(job) }),
  ];
}

async function cancelJob(job) {
  await requestJson(`${getJobRoute(job)}/cancel`, {});
  await pollStatus();
}

/** Render the state of `job` again, with the model and options that are selected now. */
async function retryJob(job) {
  const state = await fetchJobState(job);
  const { model, options } = project.settings;
  await startRenderJob({ ...state, settings: { ...state.settings, model, options } });
}

/** Reset the project to the state that `job` was rendered from. */
async function restoreJobState(job) {
  const projectId = projectInfo.id;
  const name = getCurrentName(job);
  const state = await fetchJobState(job);
  if (projectId !== projectInfo.id) return;
  // A take stores only the options of its own model.
  const ownOptionNames = session.models
    .find((model) => model.name === state.settings.model)
    ?.options.map((option) => option.name);
  const otherOptions = Object.entries(project.settings.options).filter(([option]) => !ownOptionNames?.includes(option));
  state.settings.options = { ...Object.fromEntries(otherOptions), ...state.settings.options };
  Object.assign(project, normalizeState(state));
  if (commitEdit(`bringing back ${name}`, { trajectoryIndex: null, regionIndex: null, isEditingInterval: false })) {
    showToast(`The project is as it was for ${name}.`, { actions: { Undo: undoEdit } });
  } else {
    showToast(`The project has not changed since ${name}.`);
  }
  scrollTo({ top: 0, behavior: "smooth" });
}

async function renameJob(job) {
  const name = await promptForName("Rename the take", getCurrentName(job));
  if (!name) return;
  await patchJob(job, { name });
  await pollStatus();
}

/** The card becomes a placeholder of the same height, so that no other Delete button moves under the pointer. */
async function deleteJob(job) {
  const card = cards.get(job.id);
  const name = getCurrentName(job);
  await patchJob(job, { deleted: true });
  card.style.minHeight = `${card.offsetHeight}px`;
  card.className = "deleted";
  card.dataset.status = "deleted";
  const undoButton = createButton("Undo", () => undeleteJob(job, card));
  replaceChildrenKeepingFocus(card, [createHtml("span", {}, `${name} is deleted.`), undoButton]);
  await pollStatus();
}

async function undeleteJob(job, card) {
  await patchJob(job, { deleted: false });
  card.style.minHeight = "";
  card.className = "";
  card.dataset.status = "";
  await pollStatus();
}

getElement("play-all").onclick = () => {
  for (const video of jobList.querySelectorAll("video")) {
    video.currentTime = 0;
    video.play();
  }
};
getElement("open-comparison").onclick = () => openComparison(getFinishedJobs());
window.addEventListener("focus", () => {
  if (projectInfo.id) pollStatus();
});
