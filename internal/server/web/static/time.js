// This shows times in the reader's zone, and keeps the relative ones current.

import { hasSelection } from "./common.js";

const shortFormat = new Intl.DateTimeFormat(undefined, {
  month: "short",
  day: "numeric",
  hour: "2-digit",
  minute: "2-digit",
  second: "2-digit",
  hourCycle: "h23",
});
const fullFormat = new Intl.DateTimeFormat(undefined, { dateStyle: "full", timeStyle: "long" });

const minute = 60;
const hour = 60 * minute;
const day = 24 * hour;

/**
 * Returns a duration in its largest sensible unit. It must agree with textfmt.Roughly in Go.
 * @param {number} milliseconds
 * @returns {string}
 */
function roughly(milliseconds) {
  const seconds = Math.max(0, Math.floor(milliseconds / 1000));
  if (seconds < 2 * minute) return `${seconds}s`;
  if (seconds < 2 * hour) return `${Math.floor(seconds / minute)}m`;
  if (seconds < 2 * day) return `${Math.floor(seconds / hour)}h`;
  return `${Math.floor(seconds / day)}d`;
}

/**
 * @param {number} at The time, in milliseconds since 1970.
 * @param {string | undefined} form The data-as of its element.
 * @returns {string}
 */
function formatTime(at, form) {
  switch (form) {
    case "ago":
      return `${roughly(Date.now() - at)} ago`;
    case "in":
      return `in ${roughly(at - Date.now())}`;
    default:
      return shortFormat.format(at);
  }
}

/**
 * Rewrites the text of each time element, unless it is selected.
 * @param {ParentNode} within
 * @returns {void}
 */
export function updateTimes(within) {
  for (const element of within.querySelectorAll("time")) {
    const at = Date.parse(element.dateTime);
    const text = formatTime(at, element.dataset.as);
    element.title ||= fullFormat.format(at);
    if (element.textContent !== text && !hasSelection(element)) element.textContent = text;
  }
}
