// Signs in with the form's token, or with the code that `muster ui` put after the #.

import { explain, fieldsOf, find, request } from "./page.js";

const form = find("#signin", HTMLFormElement);

/** Goes to the page that was asked for, if it is one of the console's. */
function enter() {
  const next = new URL(new URLSearchParams(location.search).get("next") ?? "/", location.origin);
  location.replace(next.origin === location.origin ? next.href : "/");
}

/**
 * @param {URLSearchParams} fields
 * @returns {Promise<boolean>}
 */
async function signIn(fields) {
  try {
    /** @type {import("./page.js").Reply} */
    const { key = "" } = await (await request("/signin", fields)).json();
    localStorage.setItem("key", key);
    return true;
  } catch (error) {
    find("#refusal", HTMLElement).textContent = explain(error);
    return false;
  }
}

async function redeem() {
  const code = location.hash.slice(1);
  if (!code) return;
  history.replaceState(null, "", location.pathname + location.search);
  // A link that is spent is no matter to a browser that is still signed in.
  if ((await signIn(new URLSearchParams({ code }))) || (await fetch("/search", { method: "HEAD", redirect: "manual" })).ok) enter();
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  if (await signIn(fieldsOf(form))) enter();
});
addEventListener("hashchange", redeem);
redeem();
