// Follows output. See logs.go. A line only ever becomes textContent.

import { explain, find, Refusal, request, selected, whileVisible } from "./page.js";

/**
 * @typedef {object} Piece
 * @property {string} [label]
 * @property {string} [node]
 * @property {"stdout" | "stderr"} [stream]
 * @property {string[]} [lines]
 * @property {string} [notice]
 * @property {string} [source]
 * @property {string} [cursor]
 * @property {boolean} [end]
 */

/** A view keeps this many lines, and four times as many while it is scrolled back. */
const keptLines = 5000;
const keptCursors = 4000;

/**
 * Yields the pieces of an answer, as many at a time as have come.
 * @param {Response} response
 * @returns {AsyncGenerator<Piece[]>}
 */
async function* piecesOf(response) {
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; reader; ) {
    const { value, done } = await reader.read();
    if (done) return;
    const lines = (rest + value).split("\n");
    rest = lines.pop() ?? "";
    yield lines.map((line) => JSON.parse(line));
  }
}

/**
 * Says where a line is from, in a colour that is the same for the same text.
 * @param {HTMLElement} line
 * @param {string} text
 */
function label(line, text) {
  line.dataset.label = text;
  line.style.setProperty("--hue", String([...text].reduce((hue, letter) => (hue * 7 + letter.charCodeAt(0) * 47) % 360, 0)));
}

export class LogView {
  /** @type {Map<string, string>} */
  #cursors = new Map();
  #ended = false;

  /** @param {HTMLElement} root */
  constructor(root) {
    this.root = root;
    this.lines = find(".lines", HTMLElement, root);
    this.text = find("input", HTMLInputElement, root);
    this.stream = find("select", HTMLSelectElement, root);
    this.state = find("[role=status]", HTMLElement, root);
    const jump = find("button", HTMLButtonElement, root);
    jump.addEventListener("click", () => {
      this.lines.focus();
      this.#toEnd();
    });
    this.lines.addEventListener("scroll", () => (jump.hidden = this.#atEnd()));
    root.addEventListener("input", () => {
      for (const line of this.lines.querySelectorAll("div")) this.#sift(line);
      this.#toEnd();
    });
    whileVisible((signal) => this.#follow(signal));
  }

  #atEnd() {
    return this.lines.scrollHeight - this.lines.scrollTop - this.lines.clientHeight < 8;
  }

  #toEnd() {
    this.lines.scrollTop = this.lines.scrollHeight;
  }

  /** @param {HTMLElement} line */
  #sift(line) {
    const text = `${line.dataset.label ?? ""} ${line.textContent}`.toLowerCase();
    line.hidden = !text.includes(this.text.value.toLowerCase()) || !line.className.includes(this.stream.value);
  }

  /** @param {AbortSignal} signal */
  async #follow(signal) {
    while (!this.#ended && !signal.aborted && this.root.isConnected) {
      let state = "Reconnecting…";
      try {
        const resume = new URLSearchParams([...this.#cursors.values()].map((cursor) => ["resume", cursor]));
        const response = await request(this.root.dataset.source ?? "", resume, signal);
        this.state.textContent = "Following";
        for await (const pieces of piecesOf(response)) {
          this.#add(pieces);
          await new Promise(requestAnimationFrame); // a flood is read no faster than it is drawn
          if (signal.aborted) return;
        }
      } catch (error) {
        if (error instanceof Refusal) state = explain(error);
        else if (!signal.aborted) console.warn("the log broke off:", error);
      }
      if (signal.aborted) return;
      this.state.textContent = this.#ended ? "End of output" : state;
      await new Promise((resume) => setTimeout(resume, 1000));
    }
  }

  /** @param {Piece[]} pieces */
  #add(pieces) {
    const following = this.#atEnd() && !selected(this.lines);
    /** @type {[Piece, string, string][]} */
    const rows = [];
    for (const piece of pieces) {
      if (piece.notice) rows.push([piece, "notice", piece.notice]);
      for (const text of piece.lines ?? []) rows.push([piece, piece.stream ?? "", text]);
      this.#note(piece);
    }
    for (const [piece, kind, text] of rows.slice(-keptLines)) {
      const line = document.createElement("div");
      line.className = kind;
      line.textContent = text;
      if (piece.label) label(line, `${piece.label} ${piece.node}`);
      this.#sift(line);
      this.lines.append(line);
    }
    for (let extra = this.lines.childElementCount - keptLines * (following ? 1 : 4); extra > 0; extra--) this.lines.firstChild?.remove();
    if (following) this.#toEnd();
  }

  /** @param {Piece} piece */
  #note({ source, cursor, end = false }) {
    this.#ended ||= end;
    if (!source || !cursor) return;
    this.#cursors.delete(source); // so that the first is the one that has been quiet for longest
    this.#cursors.set(source, cursor);
    if (this.#cursors.size > keptCursors) this.#cursors.delete([...this.#cursors.keys()][0]);
  }
}
