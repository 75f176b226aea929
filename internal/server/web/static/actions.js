// This asks for confirmation of an action, and then performs it. See confirm.go.
// The dialog is outside the part of the page that is kept live.

import { describeError, find, formFields, parseHTML, post, request } from "./common.js";

const toastMs = 8000;

/** This key in sessionStorage carries a message over to the page that an action leads to. */
const pendingToastKey = "toast";

const dialog = find("#confirm", HTMLDialogElement);
const toast = find("#toast", HTMLElement);
let toastTimer = 0;

/**
 * @param {string} message
 * @param {"good" | "bad"} tone
 * @returns {void}
 */
function showToast(message, tone) {
  toast.className = tone;
  toast.textContent = message;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => toast.replaceChildren(), toastMs);
}

/**
 * @param {string} url
 * @returns {Promise<void>}
 */
async function openDialog(url) {
  try {
    const response = await request(url);
    dialog.replaceChildren(parseHTML(await response.text()));
    dialog.showModal();
  } catch (error) {
    showToast(describeError(error), "bad");
  }
}

/**
 * Submits the dialog's form. If that fails, the dialog stays open and says why.
 * @param {HTMLFormElement} form
 * @returns {Promise<void>}
 */
async function perform(form) {
  const button = find("#confirmed", HTMLButtonElement, form);
  button.disabled = true;
  try {
    const { message = "", location: next } = await post(form.action, formFields(form));
    dialog.close();
    if (next && next !== location.pathname) {
      sessionStorage.setItem(pendingToastKey, message);
      location.assign(next);
    } else {
      showToast(message, "good");
    }
  } catch (error) {
    find(".refusal", HTMLElement, form).textContent = describeError(error);
    button.disabled = false;
    button.focus();
  }
}

/** @returns {void} */
export function bindActions() {
  document.addEventListener("click", ({ target }) => {
    if (!(target instanceof HTMLButtonElement)) return;
    if (target.dataset.ask) openDialog(target.dataset.ask);
    if (target.hasAttribute("data-close")) dialog.close();
  });
  dialog.addEventListener("submit", (event) => {
    event.preventDefault();
    perform(find("form", HTMLFormElement, dialog));
  });

  // In the dialog for a scale, choosing a group fills in its current count.
  dialog.addEventListener("change", ({ target }) => {
    if (!(target instanceof HTMLSelectElement)) return;
    const count = target.selectedOptions[0].dataset.count;
    if (count) find("[name=count]", HTMLInputElement, dialog).value = count;
  });

  const pending = sessionStorage.getItem(pendingToastKey);
  sessionStorage.removeItem(pendingToastKey);
  if (pending) showToast(pending, "good");
}
