// This binds the keyboard shortcuts, which the account menu lists.

import { find } from "./common.js";

/** This is how long after "g" a letter goes to a section. */
const goToTimeoutMs = 1500;

/**
 * Moves the focus to the next or the previous row.
 * @param {1 | -1} step
 * @returns {void}
 */
function focusRow(step) {
  const rows = [...document.querySelectorAll("main [data-row]")].filter((row) => row instanceof HTMLElement);
  const current = rows.findIndex((row) => row === document.activeElement);
  const next = Math.max(0, Math.min(rows.length - 1, current + step));
  rows[next]?.focus();
}

/** @type {Record<string, (() => void) | undefined>} */
const shortcuts = {
  "/": () => find("#search", HTMLInputElement).focus(),
  "?": () => find("#account", HTMLElement).togglePopover(),
  f: () => document.querySelector("main")?.querySelector("input")?.focus(),
  j: () => focusRow(1),
  k: () => focusRow(-1),
};

/**
 * Empties a search box, and has its list follow. Browsers differ in whether they would do either.
 * @param {KeyboardEvent} event
 * @param {HTMLElement} field
 * @returns {void}
 */
function leaveField(event, field) {
  event.preventDefault();
  if (field instanceof HTMLInputElement && field.value !== "") {
    field.value = "";
    field.dispatchEvent(new Event("input", { bubbles: true }));
  }
  field.blur();
}

/** @returns {void} */
export function bindKeys() {
  let goToPressedAt = 0;
  document.addEventListener("keydown", (event) => {
    const { key, target } = event;
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (!(target instanceof HTMLElement) || target.closest("dialog")) return;
    if (target.matches("input[type=search], select, textarea")) {
      if (key === "Escape") leaveField(event, target);
      return;
    }

    const afterGoTo = Date.now() - goToPressedAt < goToTimeoutMs;
    goToPressedAt = key === "g" ? Date.now() : 0;
    const section = afterGoTo ? document.querySelector(`.bar nav [data-key="${CSS.escape(key)}"]`) : null;
    if (section instanceof HTMLElement) {
      section.click();
      return;
    }

    const shortcut = shortcuts[key];
    if (shortcut) {
      event.preventDefault();
      shortcut();
    }
  });
}
