// This follows the output of tasks (see logs.go), and searches or pages back through what they have written (see loghistory.go).

import { describeError, download, find, hasSelection, request, ServerError, whileVisible } from "./common.js";
import { createLine, createNotice } from "./loglines.js";
import { askAgainMs, readRecords, sleep, withConnection } from "./stream.js";

/** @typedef {import("./loglines.js").LogLine} LogLine */

/**
 * This is logMessage in logs.go.
 * @typedef {object} LogMessage
 * @property {string} [label]
 * @property {string} [node]
 * @property {"stdout" | "stderr"} [stream]
 * @property {string[]} [lines]
 * @property {string[]} [times]
 * @property {string} [notice]
 * @property {string} [source]
 * @property {string} [cursor]
 * @property {boolean} [end]
 */

/**
 * This is logPage in loghistory.go.
 * @typedef {object} LogPage
 * @property {LogLine[]} lines
 * @property {string[]} notices
 * @property {string} [earlier]
 */

const maxLines = 5000;
/** A view keeps more lines while it is scrolled back, so that those being read stay. */
const maxLinesScrolledBack = 4 * maxLines;
const maxCursors = 4000;
const retryDelayMs = 1000;

/** LogView fills an element of the template "log". It either follows, or shows pages of history. */
export class LogView {
  /**
   * This has the last cursor of each source, with the one that has been quiet for longest first.
   * @type {Map<string, string>}
   */
  #cursors = new Map();
  #ended = false;

  /**
   * This is what the pages were asked for with, or undefined while the view follows.
   * @type {{text: string, stream: string} | undefined}
   */
  #search;
  /** This is the "until" of the page before those that are shown. */
  #earlier = "";

  /** @type {HTMLElement} */
  #lines;
  /** @type {HTMLInputElement} */
  #textFilter;
  /** @type {HTMLSelectElement} */
  #streamFilter;
  /** @type {HTMLElement} */
  #status;
  /** @type {HTMLButtonElement} */
  #earlierButton;
  /** @type {HTMLButtonElement} */
  #liveButton;
  /** @type {() => void} */
  #restart;

  /** @param {HTMLElement} root */
  constructor(root) {
    /** @type {HTMLElement} */
    this.root = root;
    this.#lines = find(".lines", HTMLElement, root);
    this.#textFilter = find("input", HTMLInputElement, root);
    this.#streamFilter = find("select", HTMLSelectElement, root);
    this.#status = find("[role=status]", HTMLElement, root);
    this.#earlierButton = find("[name=earlier]", HTMLButtonElement, root);
    this.#liveButton = find("[name=live]", HTMLButtonElement, root);

    const jumpButton = find("[name=newest]", HTMLButtonElement, root);
    jumpButton.addEventListener("click", () => {
      this.#lines.focus();
      this.#scrollToEnd();
    });
    this.#lines.addEventListener("scroll", () => {
      jumpButton.hidden = this.#isAtEnd() || this.#search !== undefined;
    });
    root.addEventListener("input", () => this.#filtersChanged());
    root.addEventListener("submit", (event) => {
      event.preventDefault();
      this.#showHistory(0);
    });
    const downloadButton = find("[name=download]", HTMLButtonElement, root);
    downloadButton.addEventListener("click", () => download(this.#url("/logs/download", this.#filters())));
    this.#earlierButton.addEventListener("click", () => this.#showEarlier());
    this.#liveButton.addEventListener("click", () => this.#followAgain());
    this.#lines.addEventListener("click", ({ target }) => this.#toggleContext(target));
    this.#lines.addEventListener("keydown", ({ key, target }) => key === "Enter" && this.#toggleContext(target));
    this.#restart = whileVisible((signal) => this.#follow(signal));
  }

  /** @returns {boolean} */
  #isAtEnd() {
    return this.#lines.scrollHeight - this.#lines.scrollTop - this.#lines.clientHeight < 8;
  }

  /** @returns {void} */
  #scrollToEnd() {
    this.#lines.scrollTop = this.#lines.scrollHeight;
  }

  /** @returns {{text: string, stream: string}} */
  #filters() {
    return { text: this.#textFilter.value, stream: this.#streamFilter.value };
  }

  /**
   * Returns the URL of one of the console's calls for logs, for this view's target.
   * @param {string} path
   * @param {Record<string, string>} [params]
   * @returns {string}
   */
  #url(path, params = {}) {
    const query = new URLSearchParams(this.root.dataset.query);
    for (const [name, value] of Object.entries(params)) query.set(name, value);
    return `${path}?${query}`;
  }

  /** @returns {void} */
  #filtersChanged() {
    // The results of a search would hide lines that pass wider filters.
    const { text, stream } = this.#filters();
    const search = this.#search;
    if (search && (!text.includes(search.text) || !stream.includes(search.stream))) {
      this.#followAgain();
      return;
    }
    for (const line of this.#lines.querySelectorAll(":scope > div")) {
      if (line instanceof HTMLElement) this.#applyFilters(line);
    }
    this.#noteIfNoneShown();
    this.#scrollToEnd();
  }

  /**
   * Hides a line unless it passes both filters. A notice always shows.
   * @param {HTMLElement} line
   * @returns {void}
   */
  #applyFilters(line) {
    const text = `${line.dataset.label ?? ""} ${line.textContent}`.toLowerCase();
    const matchesText = text.includes(this.#textFilter.value.toLowerCase());
    const matchesStream = line.className.includes(this.#streamFilter.value);
    line.hidden = !(matchesText && matchesStream) && !line.classList.contains("notice");
  }

  /** @returns {void} */
  #noteIfNoneShown() {
    const { text, stream } = this.#filters();
    const none = this.#lines.querySelector(":scope > div:not([hidden], .notice)") === null;
    let note = "No output yet. Lines appear here as the tasks write them.";
    if (this.#search) {
      note = text || stream ? "No line that is kept matches." : "No output is kept.";
    } else if (text || stream) {
      note = "None of the latest lines matches. Search all looks through all that are kept.";
    }
    this.#lines.dataset.note = none ? note : "";
  }

  /**
   * Reads the output, and resumes whenever the read breaks off.
   * @param {AbortSignal} signal
   * @returns {Promise<void>}
   */
  async #follow(signal) {
    while (!this.#ended && !this.#search && !signal.aborted && this.root.isConnected) {
      let status = "Reconnecting…";
      let delay = retryDelayMs;
      try {
        await withConnection(async (mayHold) => {
          await this.#read(mayHold, signal);
          if (!mayHold) [status, delay] = ["Following", askAgainMs];
        });
      } catch (error) {
        if (error instanceof ServerError) {
          status = describeError(error);
        } else if (!signal.aborted) {
          console.warn("the log broke off:", error);
        }
      }
      if (signal.aborted) return;

      this.#status.textContent = this.#ended ? "End of output" : status;
      await sleep(delay);
    }
  }

  /**
   * Makes one request, from the cursors on, and shows what comes until it ends.
   * @param {boolean} follow
   * @param {AbortSignal} signal
   * @returns {Promise<void>}
   */
  async #read(follow, signal) {
    const resume = new URLSearchParams([...this.#cursors.values()].map((cursor) => ["resume", cursor]));
    const response = await request(this.#url("/logs", follow ? {} : { once: "1" }), resume, signal);
    this.#status.textContent = "Following";
    for await (const records of readRecords(response, "\n")) {
      if (signal.aborted) return;
      this.#append(records.map((record) => JSON.parse(record)));
      await new Promise(requestAnimationFrame); // A flood is read no faster than it is drawn.
    }
  }

  /**
   * @param {LogMessage[]} messages
   * @returns {void}
   */
  #append(messages) {
    const following = this.#isAtEnd() && !hasSelection(this.#lines);

    /** @type {LogLine[]} */
    const lines = [];
    for (const message of messages) {
      const { label, node, notice, stream = "" } = message;
      // A view that asks again and again would be told the same each time.
      if (notice && notice !== this.#lines.lastChild?.textContent) lines.push({ text: notice, stream: "notice", label, node });
      for (const [i, text] of (message.lines ?? []).entries()) lines.push({ text, stream, label, node, time: message.times?.[i] });
      this.#recordPosition(message);
    }
    for (const line of lines.slice(-maxLines)) {
      const element = createLine(line);
      this.#applyFilters(element);
      this.#lines.append(element);
    }

    const excess = this.#lines.childElementCount - (following ? maxLines : maxLinesScrolledBack);
    for (let i = 0; i < excess; i++) this.#lines.firstChild?.remove();
    this.#noteIfNoneShown();
    if (following) this.#scrollToEnd();
  }

  /**
   * Remembers how far the output has been read.
   * @param {LogMessage} message
   * @returns {void}
   */
  #recordPosition({ source, cursor, end }) {
    if (end) this.#ended = true;
    if (!source || !cursor) return;

    this.#cursors.delete(source); // Setting it anew moves it to the end of the map's order.
    this.#cursors.set(source, cursor);
    if (this.#cursors.size > maxCursors) {
      const [quietest] = this.#cursors.keys();
      this.#cursors.delete(quietest);
    }
  }

  /** @returns {void} */
  #followAgain() {
    this.#search = undefined;
    this.#ended = false;
    this.#cursors.clear();
    this.#lines.replaceChildren();
    this.#liveButton.hidden = true;
    this.#earlierButton.hidden = false;
    this.#noteIfNoneShown();
    this.#restart();
  }

  /**
   * Returns a page, or says what went wrong and returns undefined. So it does if the view has moved on meanwhile.
   * @param {Record<string, string>} params
   * @returns {Promise<LogPage | undefined>}
   */
  async #fetchPage(params) {
    const search = this.#search;
    const before = this.#status.textContent;
    this.#status.textContent = "Searching…";
    this.#earlierButton.disabled = true;
    try {
      const response = await request(this.#url("/logs/history", params), new URLSearchParams());
      const page = await response.json();
      if (search !== this.#search) return undefined;
      this.#status.textContent = before;
      return page;
    } catch (error) {
      this.#status.textContent = describeError(error);
      return undefined;
    } finally {
      this.#earlierButton.disabled = false;
    }
  }

  /**
   * Stops following, and shows the last page of all that passes the filters.
   * @param {number} shown How many of the lines the user has seen. The view stays at the first of those.
   * @returns {Promise<void>}
   */
  async #showHistory(shown) {
    this.#search = this.#filters();
    this.#liveButton.hidden = false;
    this.#restart();
    const page = await this.#fetchPage({ ...this.#search, shown: String(shown) });
    if (!page) return;
    this.#lines.replaceChildren();
    this.#prepend(page);
    this.#scrollToEnd();
    if (shown > 0) this.#lines.children[Math.max(0, this.#lines.childElementCount - shown)]?.scrollIntoView({ block: "nearest" });
  }

  /** @returns {Promise<void>} */
  async #showEarlier() {
    if (!this.#search) return this.#showHistory(this.#lines.querySelectorAll(":scope > div:not([hidden])").length);
    const page = await this.#fetchPage({ ...this.#search, until: this.#earlier });
    if (!page) return;
    const fromEnd = this.#lines.scrollHeight - this.#lines.scrollTop;
    this.#prepend(page);
    this.#lines.scrollTop = this.#lines.scrollHeight - fromEnd - this.#lines.clientHeight / 2;
  }

  /**
   * @param {LogPage} page
   * @returns {void}
   */
  #prepend({ lines, notices, earlier = "" }) {
    const isMatch = this.#search?.text !== "";
    const elements = lines.map((line) => {
      const element = createLine(line);
      if (isMatch) Object.assign(element, { tabIndex: 0, title: "Show or hide the lines around this" }).classList.add("match");
      return element;
    });
    for (const notice of this.#lines.querySelectorAll(".notice")) notice.remove();
    this.#lines.prepend(...elements);
    this.#lines.append(...notices.map(createNotice));

    this.#earlier = earlier;
    this.#earlierButton.hidden = earlier === "";
    const count = this.#lines.querySelectorAll(":scope > div:not(.notice)").length;
    const noun = isMatch ? (count === 1 ? "match" : "matches") : count === 1 ? "line" : "lines";
    this.#status.textContent = `${earlier ? "The last" : "All"} ${count.toLocaleString()} ${noun}`;
    if (count < 2 && !earlier) this.#status.textContent = `${count} ${noun}`;
    this.#noteIfNoneShown();
  }

  /**
   * Shows a match among the lines that its alloc wrote before and after it, or hides those again.
   * @param {EventTarget | null} target
   * @returns {Promise<void>}
   */
  async #toggleContext(target) {
    const match = target instanceof Element ? target.closest(".match") : null;
    if (!(match instanceof HTMLElement) || hasSelection(match)) return;
    if (match.nextElementSibling?.matches(".context")) {
      match.nextElementSibling.remove();
      return;
    }

    const { time = "", alloc = "" } = match.dataset;
    const page = await this.#fetchPage({ namespace: "", target: alloc, until: time, around: "1" });
    if (!page || match.nextElementSibling?.matches(".context")) return;
    const context = document.createElement("blockquote");
    context.className = "context";
    context.append(...page.lines.map(createLine), ...page.notices.map(createNotice));
    const own = [...context.querySelectorAll("div")].find((line) => line.dataset.time === time && line.textContent === match.textContent);
    own?.classList.add("own");
    match.after(context);
    own?.scrollIntoView({ block: "nearest" });
  }
}
