// This fetches a page's content. The browser's own request for the page
// shows only the cookie, so it is answered with nothing of the cluster.

import { sessionHeaders } from "./common.js";

const retryDelayMs = 1000;

/**
 * Goes to where the page was left, or to the part that its address names. The browser tried to while the page was empty.
 * @returns {void}
 */
function restorePosition() {
  if (history.state?.scrollY) scrollTo(0, history.state.scrollY);
  else document.getElementById(location.hash.slice(1))?.scrollIntoView();
  addEventListener("scrollend", () => history.replaceState({ scrollY }, ""));
}

/** @returns {Promise<void>} */
async function load() {
  let html;
  try {
    const response = await fetch(location.pathname + location.search, { headers: sessionHeaders() });
    if (response.redirected) {
      location.replace(response.url);
      return;
    }
    html = await response.text();
  } catch {
    setTimeout(load, retryDelayMs);
    return;
  }

  const page = new DOMParser().parseFromString(html, "text/html");
  document.title = page.title;
  document.body.replaceWith(page.body);
  await import("./console.js");
  restorePosition();
  document.documentElement.ariaBusy = null;
}

document.documentElement.ariaBusy = "true";
load();
