// DOM helpers. Strings are always inserted as text nodes, never parsed as HTML.

import { clamp } from "./curves.js";
import { parseNumber } from "./values.js";

export const COLORS = ["#ff4060", "#40c8ff", "#ffd030", "#70f080", "#d080ff", "#ff9030"];
/** The direction of each arrow key in a plot whose y axis points up. */
export const PLOT_DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1] };

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const MENU_MARGIN = 8; // CSS pixels between a menu and the edge of the window
const MENU_OFFSET = 4; // CSS pixels between a menu and its button

export const getElement = (id) => document.getElementById(id);
export const isTouchDevice = () => matchMedia("(pointer: coarse)").matches;

/** Attributes named `on...` are event handlers. Falsy children are skipped. */
function initializeElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element[name] = value;
    else element.setAttribute(name, value);
  }
  element.append(...children.filter(Boolean));
  return element;
}

export function createHtml(tag, attributes = {}, ...children) {
  return initializeElement(document.createElement(tag), attributes, children);
}

export function createSvg(tag, attributes = {}, ...children) {
  return initializeElement(document.createElementNS(SVG_NAMESPACE, tag), attributes, children);
}

/** The button ignores the second click of a double click, which may land on a button that the first one created. */
export function createButton(content, onClick, attributes = {}) {
  const onclick = (event) => event.detail < 2 && onClick(event);
  return createHtml("button", { type: "button", ...attributes, onclick }, content);
}

/** Replace the children of `parent`. Focus moves to the new child with the same `data-key`, or else to `parent`. */
export function replaceChildrenKeepingFocus(parent, children) {
  const focused = parent.contains(document.activeElement) ? document.activeElement : null;
  parent.replaceChildren(...children.filter(Boolean));
  if (!focused) return;
  const replacement = parent.querySelector(`[data-key="${focused.dataset.key}"]`) ?? parent;
  replacement.focus({ preventScroll: true });
}

/** Wrap `render` so that it runs only when the JSON of `getDependencies()` has changed since the last call. */
export function memoizeRender(getDependencies, render) {
  let previousKey;
  return () => {
    const key = JSON.stringify(getDependencies());
    if (key !== previousKey) render();
    previousKey = key;
  };
}

/**
 * The number in a text field, or null after showing why it is invalid. An optional field may be empty, which is NaN.
 * The field's `data-min`, `data-max` and `data-integer` give the valid values.
 */
export function readNumberField(input) {
  const { min, max, integer } = input.dataset;
  const value = parseNumber(input.value);
  const isInRange = value >= Number(min) && value <= Number(max) && (!integer || Number.isInteger(value));
  const isValid = isInRange || (!input.required && !input.value.trim());
  input.setCustomValidity(isValid ? "" : `Enter a ${integer ? "whole " : ""}number from ${min} to ${max}.`);
  return input.reportValidity() && isValid ? value : null;
}

export function setNumberField(input, value) {
  input.value = value;
  input.setCustomValidity("");
}

/** The [x, y] of a pointer event in the user coordinates of an SVG element. */
export function getSvgPoint(element, event) {
  const screenToSvg = element.getScreenCTM().inverse();
  const { x, y } = new DOMPoint(event.clientX, event.clientY).matrixTransform(screenToSvg);
  return [x, y];
}

function positionMenu(menu, menuButton) {
  const anchor = menuButton.getBoundingClientRect();
  const { offsetWidth: width, offsetHeight: height } = menu;
  const fitsBelow = anchor.bottom + height + MENU_MARGIN < innerHeight;
  menu.style.left = `${clamp(anchor.left, MENU_MARGIN, innerWidth - width - MENU_MARGIN)}px`;
  menu.style.top = `${fitsBelow ? anchor.bottom + MENU_OFFSET : anchor.top - height - MENU_OFFSET}px`;
}

function openMenu(menuButton, actions) {
  const menu = createHtml("div", { class: "menu", popover: "" });
  for (const [label, action] of Object.entries(actions)) {
    if (!action) continue;
    const item = createButton(label, () => {
      menu.remove();
      menuButton.focus();
      action();
    });
    menu.append(item);
  }
  menu.ontoggle = ({ newState }) => {
    if (newState === "closed") menu.remove();
  };
  // A modal dialog makes everything outside it inert.
  const container = menuButton.closest("dialog") ?? document.body;
  container.append(menu);
  menu.showPopover();
  positionMenu(menu, menuButton);
  menu.firstElementChild.focus();
}

/** A "⋯" button that opens a menu. `actions` maps labels to callbacks; falsy entries are omitted. */
export function createMenuButton(label, actions, attributes = {}) {
  const menuAttributes = { class: "menu-button", "aria-label": label, "aria-haspopup": "true", ...attributes };
  return createButton("⋯", (event) => openMenu(event.currentTarget, actions), menuAttributes);
}

/** Show the rename dialog. Resolves to the entered name, or to null if it is cancelled or blank. */
export async function promptForName(title, currentName) {
  const dialog = getElement("rename-dialog");
  const input = dialog.querySelector("input");
  dialog.querySelector("h2").textContent = title;
  dialog.returnValue = "";
  input.value = currentName;
  dialog.showModal();
  input.select();
  await new Promise((resolve) => {
    dialog.onclose = resolve;
  });
  return (dialog.returnValue && input.value.trim()) || null;
}
