// This keeps the page current from the events that its own URL sends. See live.go.

import { find, formFields, parseHTML, sessionHeaders, whileVisible } from "./common.js";
import { morph } from "./morph.js";
import { askAgainMs, readRecords, sleep, withConnection } from "./stream.js";
import { updateTimes } from "./time.js";

/** The server sends something every 2.5 s while it and the leader answer. */
const staleAfterMs = 8000;
/** A connection that is quiet for this long is given up for a new one. */
const silenceTimeoutMs = 30_000;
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

const clockFormat = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });

/** This is when the page was last known to be current. */
let confirmedAt = Date.now();
let staleTimer = 0;

/**
 * @param {string} cause
 * @returns {void}
 */
function showStale(cause) {
  clearTimeout(staleTimer);
  setIndicator(`${cause} since ${clockFormat.format(confirmedAt)}`, "warn");
}

/** @returns {void} */
function expectEvent() {
  clearTimeout(staleTimer);
  staleTimer = setTimeout(() => showStale("Stale"), staleAfterMs);
}

/**
 * @param {string} record An event as the server sends it.
 * @returns {void}
 */
function handleEvent(record) {
  const [, name, data] = /^event: (\w+)\ndata: (.*)/s.exec(record) ?? [];
  if (name === "stale") {
    showStale("No leader, stale");
    return;
  }
  // Of a page that was made with no leader, the parts outside main are lacking too.
  if (name === "signedout" || document.body.hasAttribute("data-incomplete")) {
    location.reload();
    return;
  }
  if (name === "page") updatePage(JSON.parse(data));
  confirmedAt = Date.now();
  setIndicator("Live", "good");
  expectEvent();
}

/**
 * Makes one request for the page's events, and handles them until it ends.
 * @param {boolean} mayHold
 * @param {AbortSignal} signal
 * @returns {Promise<void>}
 */
async function receive(mayHold, signal) {
  const silence = new AbortController();
  let silenceTimer = setTimeout(() => silence.abort(), silenceTimeoutMs);
  const headers = { ...sessionHeaders(), Accept: "text/event-stream", "Muster-Once": mayHold ? "" : "1" };
  const response = await fetch(location.pathname + location.search, { headers, signal: AbortSignal.any([signal, silence.signal]) });
  if (!response.ok) throw new Error(response.statusText);
  for await (const records of readRecords(response, "\n\n")) {
    if (signal.aborted) return;
    clearTimeout(silenceTimer);
    silenceTimer = setTimeout(() => silence.abort(), silenceTimeoutMs);
    records.forEach(handleEvent);
  }
}

/**
 * Keeps the page current until the signal aborts.
 * @param {AbortSignal} signal
 * @returns {Promise<void>}
 */
async function connect(signal) {
  // A page that has been out of view is stale at once, and says so unless it hears soon.
  clearTimeout(staleTimer);
  staleTimer = setTimeout(() => showStale("Stale"), Math.max(askAgainMs, confirmedAt + staleAfterMs - Date.now()));
  while (!signal.aborted) {
    let delay = reconnectDelayMs;
    try {
      await withConnection((mayHold) => {
        if (!mayHold) delay = askAgainMs;
        return receive(mayHold, signal);
      });
    } catch {
      if (!signal.aborted) showStale("Offline");
    }
    await sleep(delay);
  }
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
