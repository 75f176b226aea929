import { offerActions } from "./actions.js";
import { bindKeys } from "./keys.js";
import { keepLive } from "./live.js";
import { LogView } from "./logs.js";
import { find } from "./page.js";

keepLive();
offerActions();
bindKeys();

const theme = find("#theme", HTMLSelectElement);
theme.value = document.documentElement.dataset.theme ?? "";
theme.addEventListener("change", () => {
  document.documentElement.dataset.theme = theme.value;
  localStorage.setItem("theme", theme.value);
});

/** @type {LogView | undefined} */
let log;

/** A page that began as an error gets its log later. */
function attachLog() {
  const root = document.getElementById("log");
  if (root && root !== log?.root) log = new LogView(root);
}
attachLog();
find("#main", HTMLElement).addEventListener("shown", attachLog);
