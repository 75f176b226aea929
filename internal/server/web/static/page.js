// What the other scripts share.

/**
 * Returns an element that the templates promise.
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
 * Parses what the server has rendered.
 * @param {string} html
 * @returns {DocumentFragment}
 */
export function parse(html) {
  const template = document.createElement("template");
  template.innerHTML = html;
  return template.content;
}

/**
 * @param {HTMLFormElement} form
 * @returns {URLSearchParams}
 */
export function fieldsOf(form) {
  return new URLSearchParams([...new FormData(form)].map(([name, value]) => [name, String(value)]));
}

/** @typedef {{message?: string, location?: string, key?: string}} Reply See session.go. */

/** The server has answered, and said no. */
export class Refusal extends Error {}

/**
 * Makes a request with the session's key: a POST if it has fields.
 * @param {string} url
 * @param {URLSearchParams} [fields]
 * @param {AbortSignal} [signal]
 * @returns {Promise<Response>}
 */
export async function request(url, fields, signal) {
  const headers = { "Muster-Session-Key": localStorage.getItem("key") ?? "" };
  const response = await fetch(url, { method: fields ? "POST" : "GET", body: fields, headers, signal });
  if (response.ok) return response;
  /** @type {Reply} */
  const reply = await response.json();
  throw new Refusal(reply.message);
}

/**
 * Says what went wrong with a request.
 * @param {unknown} error
 * @returns {string}
 */
export function explain(error) {
  const message = error instanceof Refusal ? error.message : "the node does not answer; see that it is up, and try again";
  return message.charAt(0).toUpperCase() + message.slice(1) + ".";
}

/**
 * Runs a task while the page is in view. A browser allows a host only a few
 * connections, which pages in the background would use up.
 * @param {(signal: AbortSignal) => void} task
 * @returns {() => void} A function that starts it anew.
 */
export function whileVisible(task) {
  let running = new AbortController();
  const restart = () => {
    running.abort();
    running = new AbortController();
    if (!document.hidden) task(running.signal);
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
export function selected(node) {
  const selection = getSelection();
  return selection !== null && !selection.isCollapsed && selection.containsNode(node, true);
}
