// Creating and opening projects, and the dialog that lists them.

import { requestJson } from "./api.js";
import { loadStoredProject, saveProject } from "./autosave.js";
import {
  createButton,
  createHtml,
  createMenuButton,
  getElement,
  promptForName,
  replaceChildrenKeepingFocus,
} from "./dom.js";
import { createEmptyState, getMedia, projectInfo, updateView } from "./store.js";
import { pluralize } from "./text.js";
import { dismissToast } from "./toasts.js";

export const DEFAULT_PROJECT_NAME = "Untitled";

const dialog = getElement("project-dialog");
const errorLabel = getElement("project-list-error");
/** The projects deleted since the dialog was opened, by id. They stay in the list with an Undo button. */
const deletedSummaries = new Map();

const patchProject = (id, changes) => requestJson(`projects/${id}`, changes, { method: "PATCH" });

function activateProject(storedProject) {
  dismissToast();
  history.replaceState(null, "", `#${storedProject.id}`);
  return loadStoredProject(storedProject);
}

async function openProject(id) {
  await saveProject();
  await activateProject(await requestJson(`projects/${id}`));
}

function postProject(name, state, deleted) {
  return requestJson("projects", { name, initial_step: { label: "starting the project", state }, deleted });
}

export async function createProject(name, state = createEmptyState()) {
  await saveProject();
  await activateProject(await postProject(name, state, false));
}

/** Create an empty project that accepts uploads but is not listed until `openHiddenProject`. Resolves to its id. */
export async function createHiddenProject() {
  const { id } = await postProject(DEFAULT_PROJECT_NAME, createEmptyState(), true);
  return id;
}

export async function openHiddenProject(id) {
  await patchProject(id, { deleted: false });
  await openProject(id);
}

/** Open the project `requestedId` if it is readable, or else the most recently edited. False if there is none. */
export async function openProjectOrLatest(requestedId) {
  const summaries = await requestJson("projects");
  const ids = summaries.filter(({ error }) => !error).map(({ id }) => id);
  if (!ids.length) return false;
  await openProject(ids.includes(requestedId) ? requestedId : ids[0]);
  return true;
}

/** Switch to another project after the open one has been deleted. */
export async function closeDeletedProject() {
  const hasOtherProject = await openProjectOrLatest();
  if (!hasOtherProject) await createProject(DEFAULT_PROJECT_NAME);
}

/** With `unique`, the server appends a number if another project has that name. */
export async function renameProject(id, name, { unique = false } = {}) {
  const summary = await patchProject(id, { name, unique });
  if (id === projectInfo.id) projectInfo.name = summary.name;
  updateView();
}

async function promptToRename({ id, name }) {
  const newName = await promptForName("Rename the project", name);
  if (newName) await renameProject(id, newName);
}

async function deleteProject(summary) {
  await patchProject(summary.id, { deleted: true });
  deletedSummaries.set(summary.id, summary);
  if (summary.id === projectInfo.id) await closeDeletedProject();
}

async function restoreProject({ id }) {
  await patchProject(id, { deleted: false });
  deletedSummaries.delete(id);
}

const duplicateProject = ({ id }) => requestJson(`projects/${id}/copies`, {});

function showError(error) {
  errorLabel.textContent = error.message;
}

function createThumbnails({ id, images = [], video }) {
  const paths = video
    ? [`frames/${video}/0`]
    : images.slice(0, 2).map(({ file }) => `images/${images[0].file}/${file}?small=1`);
  const onerror = (event) => event.target.remove();
  const thumbnails = paths.map((path) =>
    createHtml("img", { src: `api/projects/${id}/${path}`, alt: "", loading: "lazy", onerror }),
  );
  return createHtml("span", { class: "project-thumbnails" }, ...thumbnails);
}

function describeProject({ images, video, job_count: jobCount, edited }) {
  const date = new Date(1000 * edited);
  const isToday = date.toDateString() === new Date().toDateString();
  const details = [video ? "Video" : pluralize(images.length, "image")];
  if (jobCount) details.push(pluralize(jobCount, "take"));
  details.push(date.toLocaleString([], isToday ? { timeStyle: "short" } : { dateStyle: "medium" }));
  return details.join(" · ");
}

function createProjectCard(summary) {
  const { id, name, error } = summary;
  const createHandler = (action) => () => action(summary).then(refreshProjectList, showError);
  if (deletedSummaries.has(id)) {
    const undoButton = createButton("Undo", createHandler(restoreProject), { "data-key": id });
    return createHtml("li", { class: "deleted" }, createHtml("span", {}, `${name} is deleted.`), undoButton);
  }

  const handleOpen = () => openProject(id).then(() => dialog.close(), showError);
  const attributes = { class: "open-project", "aria-current": id === projectInfo.id };
  const openButton = createButton(createThumbnails(summary), handleOpen, attributes);
  openButton.append(
    createHtml("b", {}, name),
    createHtml("span", { class: "muted" }, error ?? describeProject(summary)),
  );
  const actions = {
    Rename: !error && createHandler(promptToRename),
    Duplicate: !error && createHandler(duplicateProject),
    Delete: createHandler(deleteProject),
  };
  return createHtml("li", {}, openButton, createMenuButton(`More for ${name}`, actions, { "data-key": id }));
}

async function refreshProjectList() {
  await saveProject();
  const summaries = [...(await requestJson("projects")), ...deletedSummaries.values()];
  summaries.sort((a, b) => b.edited - a.edited);
  replaceChildrenKeepingFocus(getElement("project-list"), summaries.map(createProjectCard));
  errorLabel.textContent = "";
}

getElement("open-project-dialog").onclick = async () => {
  deletedSummaries.clear();
  await refreshProjectList();
  dialog.showModal();
};
getElement("name").onclick = () => promptToRename(projectInfo);
getElement("new-project").onclick = async () => {
  if (getMedia().length) await createProject(DEFAULT_PROJECT_NAME);
  dialog.close();
};
