// This signs in with the form's token, or with the code that `muster ui` put after the #.

import { describeError, find, formFields, post, sessionHeaders } from "./common.js";

const form = find("#signin", HTMLFormElement);

/**
 * Goes to the page that was asked for, if it is one of the console's.
 * @returns {void}
 */
function goToNextPage() {
  const next = new URL(new URLSearchParams(location.search).get("next") ?? "/", location.origin);
  location.replace(next.origin === location.origin ? next.href : "/");
}

/**
 * Starts a session and keeps its key, or shows why it could not.
 * @param {URLSearchParams} fields
 * @returns {Promise<boolean>} Whether it succeeded.
 */
async function signIn(fields) {
  try {
    const { key = "" } = await post("/signin", fields);
    localStorage.setItem("key", key);
    return true;
  } catch (error) {
    find("#refusal", HTMLElement).textContent = describeError(error);
    return false;
  }
}

/**
 * Asks for the cheapest page, which redirects unless the browser has a session.
 * @returns {Promise<boolean>}
 */
async function isSignedIn() {
  const response = await fetch("/search", { method: "HEAD", headers: sessionHeaders(), redirect: "manual" });
  return response.ok;
}

/** @returns {Promise<void>} */
async function signInWithCode() {
  const code = location.hash.slice(1);
  if (!code) return;
  history.replaceState(null, "", location.pathname + location.search); // This keeps the code out of the history.

  const succeeded = await signIn(new URLSearchParams({ code }));
  // A link that has been used before still leads in if the browser has a session.
  if (succeeded || (await isSignedIn())) goToNextPage();
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  const succeeded = await signIn(formFields(form));
  if (succeeded) goToNextPage();
});
addEventListener("hashchange", signInWithCode);
signInWithCode();
