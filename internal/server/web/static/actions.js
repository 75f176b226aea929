// Asks before an action, and then does it. See confirm.go. The dialog is
// outside the part of the page that is kept live.

import { explain, fieldsOf, find, parse, request } from "./page.js";

const dialog = find("#confirm", HTMLDialogElement);
const toast = find("#toast", HTMLElement);
let toastTimer = 0;

/**
 * @param {string} message
 * @param {"good" | "bad"} tone
 */
function tell(message, tone) {
  toast.className = tone;
  toast.textContent = message;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => toast.replaceChildren(), 8000);
}

/** @param {string} url */
async function ask(url) {
  try {
    dialog.replaceChildren(parse(await (await request(url)).text()));
    dialog.showModal();
  } catch (error) {
    tell(explain(error), "bad");
  }
}

/** @param {HTMLFormElement} form */
async function perform(form) {
  const button = find("#confirmed", HTMLButtonElement, form);
  button.disabled = true;
  try {
    /** @type {import("./page.js").Reply} */
    const { message = "", location: next } = await (await request(form.action, fieldsOf(form))).json();
    dialog.close();
    if (next && next !== location.pathname) {
      sessionStorage.setItem("told", message);
      location.assign(next);
    } else {
      tell(message, "good");
    }
  } catch (error) {
    find(".refusal", HTMLElement, form).textContent = explain(error);
    button.disabled = false;
    button.focus();
  }
}

export function offerActions() {
  document.addEventListener("click", ({ target }) => {
    if (!(target instanceof HTMLButtonElement)) return;
    if (target.dataset.ask) ask(target.dataset.ask);
    if (target.hasAttribute("data-close")) dialog.close();
  });
  dialog.addEventListener("submit", (event) => {
    event.preventDefault();
    perform(find("form", HTMLFormElement, dialog));
  });
  dialog.addEventListener("change", ({ target }) => {
    const count = target instanceof HTMLSelectElement ? target.selectedOptions[0].dataset.count : undefined;
    if (count) find("[name=count]", HTMLInputElement, dialog).value = count;
  });
  const told = sessionStorage.getItem("told");
  sessionStorage.removeItem("told");
  if (told) tell(told, "good");
}
