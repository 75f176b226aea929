// This starts every page but the one for signing in, once load.js has fetched it.

import { bindActions } from "./actions.js";
import { find } from "./common.js";
import { bindKeys } from "./keys.js";
import { keepLive } from "./live.js";
import { LogView } from "./logs.js";

/**
 * Lets the user choose a theme, which theme.js applies on later pages.
 * @returns {void}
 */
function bindThemeMenu() {
  const menu = find("#theme", HTMLSelectElement);
  menu.value = document.documentElement.dataset.theme ?? "";
  menu.addEventListener("change", () => {
    document.documentElement.dataset.theme = menu.value;
    localStorage.setItem("theme", menu.value);
  });
}

/** @type {LogView | undefined} */
let logView;

/**
 * Starts following the page's log, if it has one that is not followed yet.
 * @returns {void}
 */
function attachLogView() {
  const root = document.getElementById("log");
  if (root && root !== logView?.root) logView = new LogView(root);
}

keepLive();
bindActions();
bindKeys();
bindThemeMenu();
attachLogView();
// A page that began as an error gets its log with a later update.
find("#main", HTMLElement).addEventListener("updated", attachLogView);
