// This keeps the page current from the events that its own URL sends. See live.go.

import { find, formFields, parseHTML, whileVisible } from "./common.js";
import { morph } from "./morph.js";
import { updateTimes } from "./time.js";

/** The server sends something every 10 s, so a connection that is quiet for this long is dead. */
const silenceTimeoutMs = 45_000;
const reconnectDelayMs = 1000;
/** This is how long typing must pause before a filter is applied. */
const filterDelayMs = 150;

const main = find("#main", HTMLElement);
const indicator = find("#link", HTMLElement);

/**
 * This is the newest page, while a selection keeps some of it from being shown.
 * @type {string | undefined}
 */
let pendingHTML;

/**
 * @param {string} text
 * @param {"good" | "warn"} tone
 * @returns {void}
 */
function setIndicator(text, tone) {
  // A screen reader would announce the text each time that it is set.
  if (indicator.textContent !== text) indicator.textContent = text;
  indicator.className = `link-state ${tone}`;
}

/**
 * @param {string} html
 * @returns {void}
 */
function updatePage(html) {
  const next = parseHTML(html);
  updateTimes(next);
  const complete = morph(main, next);
  pendingHTML = complete ? undefined : html;
  main.dispatchEvent(new Event("updated"));
}

/**
 * Receives the page's events until the signal aborts.
 * @param {AbortSignal} signal
 * @returns {void}
 */
function connect(signal) {
  const source = new EventSource(location.pathname + location.search);
  let reconnectTimer = 0;

  /**
   * Shows the state of the connection, and reconnects unless there is another event in time.
   * @param {string} text
   * @param {"good" | "warn"} tone
   * @param {number} [timeoutMs]
   * @returns {void}
   */
  function setState(text, tone, timeoutMs = silenceTimeoutMs) {
    setIndicator(text, tone);
    clearTimeout(reconnectTimer);
    reconnectTimer = setTimeout(reconnect, timeoutMs);
  }

  source.addEventListener("page", (event) => {
    updatePage(JSON.parse(event.data));
    setState("Live", "good");
  });
  source.addEventListener("same", () => setState("Live", "good"));
  source.addEventListener("stale", () => setState("No leader", "warn"));
  source.addEventListener("signedout", () => location.reload());
  source.addEventListener("error", () => setState("Offline", "warn", reconnectDelayMs));
  signal.addEventListener("abort", () => {
    source.close();
    clearTimeout(reconnectTimer);
  });
}

const reconnect = whileVisible(connect);

/**
 * Applies a filter as it is typed, by putting it in the URL and connecting to that.
 * @returns {void}
 */
function bindFilters() {
  let timer = 0;
  document.addEventListener("input", ({ target }) => {
    const form = target instanceof HTMLInputElement ? target.form : null;
    if (!form?.hasAttribute("data-filter")) return;
    clearTimeout(timer);
    timer = setTimeout(() => {
      history.replaceState(null, "", `?${formFields(form)}`);
      reconnect();
    }, filterDelayMs);
  });
}

/** @returns {void} */
export function keepLive() {
  bindFilters();
  updateTimes(main);
  setInterval(() => {
    if (!document.hidden) updateTimes(main);
  }, 1000);
  document.addEventListener("selectionchange", () => {
    if (pendingHTML !== undefined && getSelection()?.isCollapsed) updatePage(pendingHTML);
  });
}
