// The render settings form. The server supplies the models and their options.

import { session } from "./api.js";
import {
  createHtml,
  getElement,
  memoizeRender,
  readNumberField,
  replaceChildrenKeepingFocus,
  setNumberField,
} from "./dom.js";
import { startRenderJob } from "./render-jobs.js";
import { commitEdit, project, projectInfo, waitForPendingEdits } from "./store.js";
import { capitalize } from "./text.js";
import { setVideoPlaying } from "./video-player.js";

/** The text that completes "changing …" in the history, by input name. */
const HISTORY_LABELS = {
  frames: "the number of frames",
  fps: "the frame rate",
  videoFps: "the frame rate",
  loop: "the loop",
  model: "the model",
};

const form = getElement("settings");
const renderButton = getElement("render");

const getSelectedModel = () => session.models.find(({ name }) => name === project.settings.model);
const formatOptionName = (name) => name.replaceAll("_", " ");
const createChoice = (value) => createHtml("option", {}, value);

function createOptionField({ name, default: defaultValue, help, choices, is_text: isText }) {
  const value = project.settings.options[name];
  const attributes = { "data-option": name, "data-key": name };
  const label = capitalize(formatOptionName(name));
  if (typeof defaultValue === "boolean") {
    const checkbox = createHtml("input", { type: "checkbox", ...attributes });
    checkbox.checked = value ?? defaultValue;
    // `help` describes the command-line flag, which inverts the default.
    const title = `${defaultValue ? "Off" : "On"}: ${help}`;
    return createHtml("label", { class: "checkbox-label", title }, checkbox, label);
  }
  if (isText) {
    const textarea = createHtml("textarea", { rows: 3, placeholder: capitalize(help), ...attributes });
    textarea.value = value ?? defaultValue ?? "";
    return createHtml("label", { class: "text-option" }, label, textarea);
  }
  let input;
  if (choices) {
    const defaultChoice = defaultValue === null && createHtml("option", { value: "" }, "default");
    input = createHtml("select", attributes, defaultChoice, ...choices.map(createChoice));
    input.value = value ?? defaultValue ?? "";
  } else {
    input = createHtml("input", { type: "text", placeholder: defaultValue ?? "default", ...attributes });
    input.value = value ?? "";
  }
  return createHtml("label", { title: capitalize(help) }, label, input);
}

function serializeFields(labels) {
  return String(labels.map(({ control }) => [control.dataset.option, control.value, control.checked]));
}

function renderModelOptions() {
  const model = getSelectedModel();
  const options = model?.options ?? [];
  const summary = model?.summary ?? "this studio was not started with that model";
  getElement("model-summary").textContent = capitalize(summary);
  getElement("model-options").hidden = !options.length;
  getElement("model-options").firstElementChild.textContent = `Options of ${project.settings.model}`;
  // Replacing fields that have not changed would interrupt a Tab from one field to the next.
  const container = getElement("option-fields");
  const fields = options.map(createOptionField);
  if (serializeFields(fields) !== serializeFields([...container.children])) {
    replaceChildrenKeepingFocus(container, fields);
  }
}

export const renderSettings = memoizeRender(
  () => [projectInfo.id, project.settings, project.video?.extras],
  () => {
    const { frames, fps, loop, model } = project.settings;
    const { elements } = form;
    const modelNames = new Set([...session.models.map(({ name }) => name), model]);
    elements.model.replaceChildren(...[...modelNames].map(createChoice));
    elements.model.value = model;
    setNumberField(elements.frames, frames);
    setNumberField(elements.fps, fps);
    elements.loop.checked = loop;
    setNumberField(elements.videoFps, project.video?.extras.fps ?? "");
    for (const label of form.querySelectorAll(".images-only")) label.hidden = project.video !== null;
    form.querySelector(".video-only").hidden = project.video === null;
    renderModelOptions();
  },
);

function getInputValue(input) {
  if ("min" in input.dataset) return readNumberField(input);
  return input.type === "checkbox" ? input.checked : input.value.trim();
}

/** Only values that differ from the default are stored. */
function setModelOption(option, value) {
  const isDefault = value === "" || String(value) === String(option.default);
  if (isDefault) delete project.settings.options[option.name];
  else project.settings.options[option.name] = value;
}

form.onchange = ({ target: input }) => {
  const value = getInputValue(input);
  if (value === null) return;
  const option = getSelectedModel()?.options.find(({ name }) => name === input.dataset.option);
  if (option) setModelOption(option, value);
  else if (input.name === "videoFps") project.video.extras.fps = value || null;
  else project.settings[input.name] = value;
  commitEdit(`changing ${option ? formatOptionName(option.name) : HISTORY_LABELS[input.name]}`);
};
form.oninput = ({ target }) => target.setCustomValidity("");
form.onsubmit = async (event) => {
  event.preventDefault();
  if (renderButton.ariaDisabled === "true") return;
  renderButton.ariaDisabled = true;
  setVideoPlaying(false);
  try {
    await waitForPendingEdits();
    await startRenderJob();
  } finally {
    renderButton.ariaDisabled = false;
  }
};
renderButton.onclick = (event) => {
  if (event.detail > 1) event.preventDefault(); // the second click of a double click
};
