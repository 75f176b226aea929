// This turns lines of output into elements. A line only ever becomes
// text, so output cannot add anything to the page.

import { withColours } from "./colours.js";

/**
 * This is pageLine in loghistory.go.
 * @typedef {object} LogLine
 * @property {string} text
 * @property {string} stream Or "notice". This is a class in the style sheet.
 * @property {string} [time]
 * @property {string} [alloc]
 * @property {string} [label]
 * @property {string} [node]
 */

const timeFormat = new Intl.DateTimeFormat(undefined, {
  month: "short",
  day: "numeric",
  hour: "2-digit",
  minute: "2-digit",
  second: "2-digit",
  hourCycle: "h23",
});

/**
 * Returns a hue that is always the same for the same text.
 * @param {string} text
 * @returns {number}
 */
function hueOf(text) {
  return [...text].reduce((hue, letter) => (hue * 7 + letter.charCodeAt(0) * 47) % 360, 0);
}

/**
 * The style sheet draws the time and the label, so that a copy of some lines is the output alone.
 * @param {LogLine} line
 * @returns {HTMLElement}
 */
export function createLine({ text, stream, time, alloc, label, node }) {
  const element = document.createElement("div");
  element.className = stream;
  if (time) {
    const stamp = document.createElement("i");
    stamp.dataset.shown = timeFormat.format(Date.parse(time));
    element.append(stamp);
    Object.assign(element.dataset, { time, alloc });
  }
  if (label) {
    const source = document.createElement("b");
    element.dataset.label = source.dataset.shown = `${label} ${node}`;
    source.style.setProperty("--hue", String(hueOf(element.dataset.label)));
    element.append(source);
  }
  element.append(...withColours(text));
  return element;
}

/**
 * @param {string} text
 * @returns {HTMLElement}
 */
export function createNotice(text) {
  return createLine({ text, stream: "notice" });
}
