// Saves every edit, retries while the server is unreachable, and loads the edits of other tabs.

import { requestJson, session } from "./api.js";
import { getElement } from "./dom.js";
import { waitForDragEnd } from "./drag.js";
import { ProjectSync } from "./project-sync.js";
import { addHistoryListener, editHistory, showReplacedHistory } from "./store.js";
import { formatError } from "./text.js";
import { dismissNotice, showNotice, showToast } from "./toasts.js";

const RETRY_DELAY_MS = 1500;
const SAVE_ERROR_KEY = "save-error";

const statusLabel = getElement("save-status");
let projectSync = null;
let releaseTabLock = null;
let taskQueue = Promise.resolve();
let retryTimer = null;

const hasSaveFailed = () => statusLabel.dataset.state === "failed";

function setSaveStatus(state, text, tooltip = "") {
  statusLabel.dataset.state = state;
  statusLabel.textContent = text;
  statusLabel.title = tooltip;
}

/**
 * Each tab holds a Web Lock named by its id, which the browser releases even if the tab crashes. A page that is served
 * to another machine over HTTP has no locks. It adopts the backups of open tabs too, which then merge the same edits.
 */
async function listOpenTabs() {
  const { held = [] } = (await navigator.locks?.query()) ?? {};
  return held.map(({ name }) => name);
}

/** Open a project as the server returns it, and recover the unsaved edits that closed tabs have backed up. */
export async function loadStoredProject(storedProject) {
  projectSync?.close();
  releaseTabLock?.();
  projectSync = new ProjectSync(storedProject.id, editHistory, {
    request: requestJson,
    storage: localStorage,
    maxSteps: session.limits.steps,
    listOpenTabs,
    waitUntilIdle: waitForDragEnd,
    onReplace: showReplacedHistory,
    onNotice: showNotice,
  });
  const { promise: lockReleased, resolve } = Promise.withResolvers();
  releaseTabLock = resolve;
  navigator.locks?.request(projectSync.tabId, () => lockReleased);
  projectSync.load(storedProject);
  if (storedProject.is_recovered) showNotice("The last saved edit is corrupt. The project opened without it.");
  await saveProject(storedProject.revision);
}

async function synchronize(serverRevision) {
  clearTimeout(retryTimer);
  try {
    await projectSync.synchronize(serverRevision);
  } catch (error) {
    if (projectSync.isDirty) {
      const text = `${formatError(error)} Your edits wait in this browser until they can be saved.`;
      if (!hasSaveFailed()) showNotice(text, SAVE_ERROR_KEY);
      setSaveStatus("failed", "Not saved", error.message);
      retryTimer = setTimeout(saveProject, RETRY_DELAY_MS);
      return;
    }
  }
  if (projectSync.isDirty) return; // The edit that has just been made is next in the queue.
  if (hasSaveFailed()) showToast("Everything is saved again.");
  dismissNotice(SAVE_ERROR_KEY);
  setSaveStatus("saved", "Saved");
}

/**
 * Resolves when all edits are saved or the attempt has failed.
 * If `serverRevision` is given and differs from this tab's, the edits of other tabs are loaded too.
 */
export function saveProject(serverRevision) {
  if (projectSync) taskQueue = taskQueue.then(() => synchronize(serverRevision));
  return taskQueue;
}

addHistoryListener(() => {
  if (!hasSaveFailed()) setSaveStatus("saving", "Saving…");
  saveProject();
});

window.addEventListener("beforeunload", (event) => {
  if (projectSync?.isDirty && hasSaveFailed()) event.preventDefault();
});
window.addEventListener("pagehide", () => projectSync?.backUp());
// A mobile browser may discard a hidden tab without any further event.
document.addEventListener("visibilitychange", () => projectSync?.backUp());
