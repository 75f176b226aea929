// This asks for confirmation of an action, and then performs it. See confirm.go.
// The dialog is outside the part of the page that is kept live.

import { describeError, find, formFields, parseHTML, post, request, ServerError } from "./common.js";

const toastMs = 8000;

/** This key in sessionStorage carries a message over to the page that an action leads to. */
const pendingToastKey = "toast";

const dialog = find("#confirm", HTMLDialogElement);
const toast = find("#toast", HTMLElement);
let toastTimer = 0;

/**
 * @param {string} message
 * @param {string} tone A class in the style sheet.
 * @returns {void}
 */
function showToast(message, tone) {
  toast.className = tone;
  toast.textContent = message;
  clearTimeout(toastTimer);
  // A failure stays until it is clicked, since its user may be looking elsewhere.
  if (tone !== "bad") toastTimer = setTimeout(() => toast.replaceChildren(), toastMs);
}

/**
 * @param {string} url
 * @param {URLSearchParams} [fields]
 * @returns {Promise<void>}
 * @throws If the server refuses, or does not answer.
 */
async function openDialog(url, fields) {
  const response = await request(url, fields);
  dialog.replaceChildren(parseHTML(await response.text()));
  dialog.showModal();
}

/**
 * Opens the dialog for what a page's own form holds, or says in the form what is wrong with that.
 * @param {HTMLFormElement} form
 * @returns {Promise<void>}
 */
async function askAboutForm(form) {
  const refusal = find(".refusal", HTMLElement, form);
  refusal.textContent = "";
  try {
    await openDialog(form.action, formFields(form));
  } catch (error) {
    refusal.textContent = error instanceof ServerError ? error.message : describeError(error);
  }
}

/**
 * Submits the dialog's form. If that fails, the dialog stays open and says why.
 * The user may close it meanwhile, or open another, and is then told in a toast.
 * @param {HTMLFormElement} form
 * @returns {Promise<void>}
 */
async function perform(form) {
  const button = find("#confirmed", HTMLButtonElement, form);
  const isShown = () => dialog.open && form.isConnected;
  button.disabled = true;
  try {
    const { message = "", warning, location: next } = await post(form.action, formFields(form));
    const tone = warning ? "warn" : "good";
    const goesOn = isShown() && next && next !== location.pathname;
    if (isShown()) dialog.close();
    if (goesOn) {
      document.querySelector("[data-edited]")?.removeAttribute("data-edited");
      sessionStorage.setItem(pendingToastKey, JSON.stringify([message, tone]));
      location.assign(next);
    } else {
      showToast(message, tone);
    }
  } catch (error) {
    if (!isShown()) {
      showToast(`${find("h2", HTMLElement, form).textContent} ${describeError(error)}`, "bad");
      return;
    }
    find(".refusal[role=alert]", HTMLElement, form).textContent = describeError(error);
    button.disabled = false;
    button.focus();
  }
}

/**
 * Has a form with data-ask-form open its dialog, and keeps what is typed in it from being lost by a slip.
 * @returns {void}
 */
function bindForms() {
  document.addEventListener("submit", (event) => {
    if (!(event.target instanceof HTMLFormElement) || !event.target.hasAttribute("data-ask-form")) return;
    event.preventDefault();
    askAboutForm(event.target);
  });
  document.addEventListener("input", ({ target }) => {
    if (target instanceof HTMLTextAreaElement) target.closest("[data-ask-form]")?.setAttribute("data-edited", "");
  });
  addEventListener("beforeunload", (event) => {
    if (document.querySelector("[data-edited]")) event.preventDefault();
  });
}

/** @returns {Promise<void>} */
async function signOut() {
  const reply = await post("/signout", new URLSearchParams());
  localStorage.removeItem("key");
  location.replace(reply.location ?? "/signin");
}

/** @returns {void} */
export function bindActions() {
  bindForms();
  toast.addEventListener("click", () => toast.replaceChildren());
  // A dialog may hold a secret.
  dialog.addEventListener("close", () => dialog.open || dialog.replaceChildren());
  document.addEventListener("click", ({ target }) => {
    if (!(target instanceof HTMLButtonElement)) return;
    if (target.dataset.ask) openDialog(target.dataset.ask).catch((error) => showToast(describeError(error), "bad"));
    if (target.id === "sign-out") signOut().catch((error) => showToast(describeError(error), "bad"));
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
  if (pending) {
    const [message, tone] = JSON.parse(pending);
    showToast(message, tone);
  }
}
