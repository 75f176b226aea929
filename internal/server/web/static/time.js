// Shows times in the reader's zone, and keeps the relative ones current.

import { selected } from "./page.js";

const clock = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23" });
const whole = new Intl.DateTimeFormat(undefined, { dateStyle: "full", timeStyle: "long" });

/**
 * The twin of roughly in format.go.
 * @param {number} milliseconds
 * @returns {string}
 */
function roughly(milliseconds) {
  const seconds = Math.max(0, Math.floor(milliseconds / 1000));
  if (seconds < 120) return `${seconds}s`;
  if (seconds < 7200) return `${Math.floor(seconds / 60)}m`;
  if (seconds < 172800) return `${Math.floor(seconds / 3600)}h`;
  return `${Math.floor(seconds / 86400)}d`;
}

/** @param {ParentNode} within */
export function showTimes(within) {
  for (const time of within.querySelectorAll("time")) {
    const at = Date.parse(time.dateTime);
    const form = time.dataset.as;
    const text = form === "ago" ? `${roughly(Date.now() - at)} ago` : form === "in" ? `in ${roughly(at - Date.now())}` : clock.format(at);
    time.title ||= whole.format(at);
    if (time.textContent !== text && !selected(time)) time.textContent = text;
  }
}
