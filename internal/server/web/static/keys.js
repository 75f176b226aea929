// The keyboard shortcuts, which the account menu lists.

import { find } from "./page.js";

/** @param {number} step */
function moveRow(step) {
  const rows = [...document.querySelectorAll("main [data-row]")].filter((row) => row instanceof HTMLElement);
  const at = rows.findIndex((row) => row === document.activeElement);
  rows[Math.max(0, Math.min(rows.length - 1, at + step))]?.focus();
}

/** @type {Record<string, (() => void) | undefined>} */
const shortcuts = {
  "/": () => find("#search", HTMLInputElement).focus(),
  "?": () => find("#account", HTMLElement).togglePopover(),
  f: () => document.querySelector("main")?.querySelector("input")?.focus(),
  j: () => moveRow(1),
  k: () => moveRow(-1),
};

export function bindKeys() {
  let going = 0; // when g was pressed
  document.addEventListener("keydown", (event) => {
    const { key, target } = event;
    if (event.ctrlKey || event.metaKey || event.altKey || !(target instanceof HTMLElement) || target.closest("dialog")) return;
    if (target.matches("input[type=search], select")) {
      if (key === "Escape") target.blur();
      return;
    }
    const section = Date.now() - going < 1500 ? document.querySelector(`.bar nav [data-key="${CSS.escape(key)}"]`) : null;
    going = key === "g" ? Date.now() : 0;
    if (section instanceof HTMLElement) {
      section.click();
    } else if (shortcuts[key]) {
      event.preventDefault();
      shortcuts[key]();
    }
  });
}
