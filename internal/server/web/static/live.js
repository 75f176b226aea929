// Keeps the page current from the events that its own address sends. See live.go.

import { morph } from "./morph.js";
import { fieldsOf, find, parse, whileVisible } from "./page.js";
import { showTimes } from "./time.js";

const main = find("#main", HTMLElement);
const indicator = find("#link", HTMLElement);

/** The server sends something every 10 s. A link that has been quiet for longer is dead. */
const patience = 45_000;

/**
 * @param {string} text
 * @param {"good" | "warn"} tone
 */
function indicate(text, tone) {
  if (indicator.textContent !== text) indicator.textContent = text;
  indicator.className = `link-state ${tone}`;
}

/**
 * The newest page, while a selection keeps some of it from being shown.
 * @type {string | undefined}
 */
let withheld;

/** @param {string} html */
function show(html) {
  const next = parse(html);
  showTimes(next);
  withheld = morph(main, next) ? undefined : html;
  main.dispatchEvent(new Event("shown"));
}

/** @param {AbortSignal} signal */
function listen(signal) {
  const source = new EventSource(location.pathname + location.search);
  let timer = 0;
  /**
   * @param {string} text
   * @param {"good" | "warn"} tone
   * @param {number} wait
   */
  const report = (text, tone, wait = patience) => {
    indicate(text, tone);
    clearTimeout(timer);
    timer = setTimeout(reconnect, wait);
  };
  source.addEventListener("page", (event) => {
    show(JSON.parse(event.data));
    report("Live", "good");
  });
  source.addEventListener("same", () => report("Live", "good"));
  source.addEventListener("stale", () => report("No leader", "warn"));
  source.addEventListener("signedout", () => location.reload());
  source.addEventListener("error", () => report("Offline", "warn", 1000));
  signal.addEventListener("abort", () => {
    source.close();
    clearTimeout(timer);
  });
}

const reconnect = whileVisible(listen);

/** Filters apply as they are typed, by following another address. */
function followFilters() {
  let timer = 0;
  document.addEventListener("input", ({ target }) => {
    const form = target instanceof HTMLInputElement ? target.form : null;
    if (!form?.hasAttribute("data-filter")) return;
    clearTimeout(timer);
    timer = setTimeout(() => {
      history.replaceState(null, "", `?${fieldsOf(form)}`);
      reconnect();
    }, 150);
  });
}

export function keepLive() {
  followFilters();
  showTimes(main);
  setInterval(() => document.hidden || showTimes(main), 1000);
  document.addEventListener("selectionchange", () => {
    if (withheld !== undefined && getSelection()?.isCollapsed) show(withheld);
  });
}
