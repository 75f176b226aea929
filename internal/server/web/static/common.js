// This has what the other scripts share.

/**
 * Returns an element that the templates always have, and throws if it is missing.
 * @template {Element} T
 * @param {string} selector
 * @param {new () => T} type
 * @param {ParentNode} [within]
 * @returns {T}
 */
export function find(selector, type, within = document) {
  const found = within.querySelector(selector);
  if (!(found instanceof type)) throw new Error(`the page has no ${selector}`);
  return found;
}

/**
 * Parses HTML that the server has rendered.
 * @param {string} html
 * @returns {DocumentFragment}
 */
export function parseHTML(html) {
  const template = document.createElement("template");
  template.innerHTML = html;
  return template.content;
}

/**
 * @param {HTMLFormElement} form
 * @returns {URLSearchParams}
 */
export function formFields(form) {
  return new URLSearchParams([...new FormData(form)].map(([name, value]) => [name, String(value)]));
}

/**
 * This is reply in response.go.
 * @typedef {object} Reply
 * @property {string} [message]
 * @property {boolean} [warning]
 * @property {string} [location]
 * @property {string} [key]
 */

/** The server has answered with an error, as opposed to not answering. */
export class ServerError extends Error {}

/** @returns {string} */
function sessionKey() {
  return localStorage.getItem("key") ?? "none";
}

/**
 * Returns what each request must show beside the cookie.
 * @returns {Record<string, string>}
 */
export function sessionHeaders() {
  return { "Muster-Session-Key": sessionKey() };
}

/**
 * Has the browser save what a URL answers. A form does that as the answer comes, which a script cannot.
 * @param {string} url
 * @returns {void}
 */
export function download(url) {
  const form = Object.assign(document.createElement("form"), { method: "post", action: url, hidden: true });
  form.append(Object.assign(document.createElement("input"), { name: "session_key", value: sessionKey() }));
  document.body.append(form);
  form.submit();
  form.remove();
}

/**
 * Makes a request with the session's key. It is a POST if it has fields.
 * @param {string} url
 * @param {URLSearchParams} [fields]
 * @param {AbortSignal} [signal]
 * @returns {Promise<Response>}
 * @throws {ServerError} If the answer is an error.
 */
export async function request(url, fields, signal) {
  const response = await fetch(url, { method: fields ? "POST" : "GET", body: fields, headers: sessionHeaders(), signal });
  if (response.ok) return response;

  /** @type {Reply} */
  const reply = await response.json();
  throw new ServerError(reply.message);
}

/**
 * Posts fields, and returns the server's reply.
 * @param {string} url
 * @param {URLSearchParams} fields
 * @returns {Promise<Reply>}
 */
export async function post(url, fields) {
  const response = await request(url, fields);
  return response.json();
}

/**
 * Says in a sentence what went wrong with a request.
 * @param {unknown} error
 * @returns {string}
 */
export function describeError(error) {
  const message = error instanceof ServerError ? error.message : "the node does not answer; see that it is up, and try again";
  return message.charAt(0).toUpperCase() + message.slice(1) + ".";
}

/**
 * Runs a task while the page is in view, and aborts it while it is not. A browser
 * allows a host only a few connections, which pages in the background would use up.
 * @param {(signal: AbortSignal) => void} task
 * @returns {() => void} A function that restarts the task.
 */
export function whileVisible(task) {
  let controller = new AbortController();
  const restart = () => {
    controller.abort();
    controller = new AbortController();
    if (!document.hidden) task(controller.signal);
  };
  document.addEventListener("visibilitychange", restart);
  restart();
  return restart;
}

/**
 * Reports whether some of a node's text is selected.
 * @param {Node} node
 * @returns {boolean}
 */
export function hasSelection(node) {
  const selection = getSelection();
  return selection !== null && !selection.isCollapsed && selection.containsNode(node, true);
}
