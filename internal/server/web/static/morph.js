// Changes a page into a newer one with the fewest edits, so that focus, scroll
// positions and the selection stay. Elements are told apart by id or data-key,
// and otherwise by their order. One with data-keep belongs to a script.

import { selected } from "./page.js";

/**
 * @param {Node} node
 * @returns {string}
 */
function identity(node) {
  return node.nodeName + " " + (node instanceof Element ? node.id || (node.getAttribute("data-key") ?? "") : "");
}

/**
 * Makes the children of old like those of next, which it may take from.
 * @param {Element} old
 * @param {ParentNode} next
 * @returns {boolean} False if selected text was left as it is.
 */
export function morph(old, next) {
  /** @type {Map<string, ChildNode[]>} */
  const spare = new Map();
  for (const node of old.childNodes) {
    const alike = spare.get(identity(node)) ?? [];
    spare.set(identity(node), alike);
    alike.push(node);
  }
  let whole = true;
  const wanted = [...next.childNodes].map((model) => {
    const node = spare.get(identity(model))?.shift();
    if (node) whole = update(node, model) && whole;
    return node ?? model;
  });
  for (const node of [...spare.values()].flat()) {
    if (selected(node)) whole = false;
    else node.remove();
  }
  arrange(old, wanted);
  return whole;
}

/**
 * @param {ChildNode} node
 * @param {ChildNode} model
 * @returns {boolean} As morph does.
 */
function update(node, model) {
  if (node.isEqualNode(model)) return true;
  if (!(node instanceof Element && model instanceof Element)) {
    if (selected(node)) return false;
    node.nodeValue = model.nodeValue;
    return true;
  }
  if (node.hasAttribute("data-keep")) return true;
  for (const name of node.getAttributeNames()) {
    if (!model.hasAttribute(name) && name !== "open") node.removeAttribute(name);
  }
  for (const { name, value } of model.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  return morph(node, model);
}

/**
 * Puts children in order. Moving a node costs it the focus and the selection,
 * so the one that has them stays, and the others move around it.
 * @param {Element} parent
 * @param {ChildNode[]} wanted
 */
function arrange(parent, wanted) {
  let place = parent.firstChild;
  for (const node of wanted) {
    if (node === place || (node.parentNode === parent && (node.contains(document.activeElement) || selected(node)))) {
      place = node.nextSibling;
    } else {
      parent.insertBefore(node, place);
    }
  }
}
