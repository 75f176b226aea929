// This follows the output of tasks. See logs.go. A line only ever becomes
// textContent, so output cannot add anything to the page.

import { describeError, find, hasSelection, request, ServerError, whileVisible } from "./common.js";

/**
 * This is logMessage in logs.go.
 * @typedef {object} LogMessage
 * @property {string} [label]
 * @property {string} [node]
 * @property {"stdout" | "stderr"} [stream]
 * @property {string[]} [lines]
 * @property {string} [notice]
 * @property {string} [source]
 * @property {string} [cursor]
 * @property {boolean} [end]
 */

/**
 * @typedef {object} LogLine
 * @property {LogMessage} message The message that it came in.
 * @property {string} kind Its stream, or "notice". This is a class in the style sheet.
 * @property {string} text
 */

const maxLines = 5000;
/** A view keeps more lines while it is scrolled back, so that those being read stay. */
const maxLinesScrolledBack = 4 * maxLines;
const maxCursors = 4000;
const retryDelayMs = 1000;

/**
 * Yields the messages of a response, as many at a time as have come.
 * @param {Response} response
 * @returns {AsyncGenerator<LogMessage[]>}
 */
async function* readMessages(response) {
  if (!response.body) return;
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partialLine = "";
  while (true) {
    const { value, done } = await reader.read();
    if (done) return;
    const lines = (partialLine + value).split("\n");
    partialLine = lines.pop() ?? "";
    yield lines.map((line) => JSON.parse(line));
  }
}

/**
 * Returns a hue that is always the same for the same text.
 * @param {string} text
 * @returns {number}
 */
function hueOf(text) {
  return [...text].reduce((hue, letter) => (hue * 7 + letter.charCodeAt(0) * 47) % 360, 0);
}

/**
 * @param {LogLine} line
 * @returns {HTMLElement}
 */
function createLine({ message, kind, text }) {
  const element = document.createElement("div");
  element.className = kind;
  element.textContent = text;
  if (message.label) {
    const label = `${message.label} ${message.node}`;
    element.dataset.label = label;
    element.style.setProperty("--hue", String(hueOf(label)));
  }
  return element;
}

/** LogView fills an element of the template "log". */
export class LogView {
  /**
   * This has the last cursor of each source, with the one that has been quiet for longest first.
   * @type {Map<string, string>}
   */
  #cursors = new Map();
  #ended = false;

  /** @type {HTMLElement} */
  #lines;
  /** @type {HTMLInputElement} */
  #textFilter;
  /** @type {HTMLSelectElement} */
  #streamFilter;
  /** @type {HTMLElement} */
  #status;

  /** @param {HTMLElement} root */
  constructor(root) {
    /** @type {HTMLElement} */
    this.root = root;
    this.#lines = find(".lines", HTMLElement, root);
    this.#textFilter = find("input", HTMLInputElement, root);
    this.#streamFilter = find("select", HTMLSelectElement, root);
    this.#status = find("[role=status]", HTMLElement, root);

    const jumpButton = find("button", HTMLButtonElement, root);
    jumpButton.addEventListener("click", () => {
      this.#lines.focus();
      this.#scrollToEnd();
    });
    this.#lines.addEventListener("scroll", () => {
      jumpButton.hidden = this.#isAtEnd();
    });
    root.addEventListener("input", () => {
      for (const line of this.#lines.querySelectorAll("div")) this.#applyFilters(line);
      this.#scrollToEnd();
    });
    whileVisible((signal) => this.#follow(signal));
  }

  /** @returns {boolean} */
  #isAtEnd() {
    return this.#lines.scrollHeight - this.#lines.scrollTop - this.#lines.clientHeight < 8;
  }

  /** @returns {void} */
  #scrollToEnd() {
    this.#lines.scrollTop = this.#lines.scrollHeight;
  }

  /**
   * Hides a line unless it passes both filters.
   * @param {HTMLElement} line
   * @returns {void}
   */
  #applyFilters(line) {
    const text = `${line.dataset.label ?? ""} ${line.textContent}`.toLowerCase();
    const matchesText = text.includes(this.#textFilter.value.toLowerCase());
    const matchesStream = line.className.includes(this.#streamFilter.value);
    line.hidden = !(matchesText && matchesStream);
  }

  /**
   * Reads the output, and resumes whenever the read breaks off.
   * @param {AbortSignal} signal
   * @returns {Promise<void>}
   */
  async #follow(signal) {
    while (!this.#ended && !signal.aborted && this.root.isConnected) {
      let status = "Reconnecting…";
      try {
        await this.#read(signal);
      } catch (error) {
        if (error instanceof ServerError) {
          status = describeError(error);
        } else if (!signal.aborted) {
          console.warn("the log broke off:", error);
        }
      }
      if (signal.aborted) return;

      this.#status.textContent = this.#ended ? "End of output" : status;
      await new Promise((resolve) => setTimeout(resolve, retryDelayMs));
    }
  }

  /**
   * Makes one request, from the cursors on, and shows what comes until it ends.
   * @param {AbortSignal} signal
   * @returns {Promise<void>}
   */
  async #read(signal) {
    const resume = new URLSearchParams([...this.#cursors.values()].map((cursor) => ["resume", cursor]));
    const response = await request(this.root.dataset.source ?? "", resume, signal);
    this.#status.textContent = "Following";
    for await (const messages of readMessages(response)) {
      this.#append(messages);
      await new Promise(requestAnimationFrame); // A flood is read no faster than it is drawn.
      if (signal.aborted) return;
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
      if (message.notice) lines.push({ message, kind: "notice", text: message.notice });
      for (const text of message.lines ?? []) lines.push({ message, kind: message.stream ?? "", text });
      this.#recordPosition(message);
    }
    for (const line of lines.slice(-maxLines)) {
      const element = createLine(line);
      this.#applyFilters(element);
      this.#lines.append(element);
    }

    const excess = this.#lines.childElementCount - (following ? maxLines : maxLinesScrolledBack);
    for (let i = 0; i < excess; i++) this.#lines.firstChild?.remove();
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
}
