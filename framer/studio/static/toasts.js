// Toast notifications and progress indicators.

import { createButton, createHtml, getElement } from "./dom.js";

// The display time of a toast grows with its content.
const BASE_DURATION_MS = 3000;
const DURATION_PER_CHARACTER_MS = 40;
const DURATION_PER_BUTTON_MS = 4000;

const toast = getElement("toast");
const notices = new Map(); // by key
let dismissTimer;

/**
 * Replace the current toast; an empty `text` hides it. An error stays until it is dismissed or an edit follows.
 * `actions` maps button labels to callbacks.
 */
export function showToast(text, { isError = false, actions = {} } = {}) {
  const buttons = Object.entries(actions).map(([label, action]) =>
    createButton(label, () => {
      dismissToast();
      return action();
    }),
  );
  if (isError) buttons.push(createButton("×", dismissToast, { "aria-label": "Dismiss" }));
  toast.replaceChildren(createHtml("span", {}, text), ...buttons);
  toast.hidden = !text;
  toast.className = isError ? "toast error" : "toast";
  clearTimeout(dismissTimer);
  if (!text || isError) return;
  const duration = BASE_DURATION_MS + DURATION_PER_CHARACTER_MS * text.length + DURATION_PER_BUTTON_MS * buttons.length;
  dismissTimer = setTimeout(dismissToast, duration);
}

export function dismissToast() {
  showToast("");
}

export function dismissErrorToast() {
  if (toast.classList.contains("error")) dismissToast();
}

/** Show a message about saving. Unlike a toast, it is not replaced by later messages, unless they have its `key`. */
export function showNotice(text, key = text) {
  dismissNotice(key);
  const dismissButton = createButton("×", () => dismissNotice(key), { "aria-label": "Dismiss" });
  notices.set(key, createHtml("div", { class: "toast notice" }, createHtml("span", {}, text), dismissButton));
  toast.before(notices.get(key));
}

export function dismissNotice(key) {
  notices.get(key)?.remove();
  notices.delete(key);
}

export function removeToastAction(label) {
  const buttons = [...toast.querySelectorAll("button")];
  buttons.find((button) => button.textContent === label)?.remove();
}

/** `fraction` is in [0, 1], or null for indeterminate progress. */
export function setProgress(progressBar, fraction) {
  if (fraction === null) progressBar.removeAttribute("value");
  else progressBar.value = fraction;
}

/** Run `task({ signal, onProgress })` while a toast shows `title`, a progress bar and a Cancel button. */
export async function runWithProgress(title, task) {
  const controller = new AbortController();
  const label = createHtml("span", {}, `${title}…`);
  const progressBar = createHtml("progress");
  const indicator = createHtml(
    "div",
    { class: "toast in-progress" },
    createHtml("div", {}, label, progressBar),
    createButton("Cancel", () => controller.abort()),
  );
  const onProgress = ({ message, fraction }) => {
    label.textContent = `${title}… ${message}`;
    setProgress(progressBar, fraction);
  };
  toast.before(indicator);
  try {
    return await task({ signal: controller.signal, onProgress });
  } finally {
    indicator.remove();
  }
}
