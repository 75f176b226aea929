// This changes a page into a newer one with the fewest edits, so that the focus,
// scroll positions and the selection stay. Elements are told apart by id or
// data-key, and otherwise by their order. One with data-keep belongs to a script,
// and is left alone.

import { hasSelection } from "./common.js";

/**
 * Returns a key that is the same for the old and the new version of a node.
 * @param {Node} node
 * @returns {string}
 */
function keyOf(node) {
  if (!(node instanceof Element)) return node.nodeName;
  const id = node.id || node.getAttribute("data-key");
  return `${node.nodeName} ${id ?? ""}`;
}

/**
 * Makes the children of current like those of next. It may move nodes out of next.
 * @param {Element} current
 * @param {ParentNode} next
 * @returns {boolean} False if selected text was left as it is, so that the change is not complete.
 */
export function morph(current, next) {
  /** @type {Map<string, ChildNode[]>} */
  const unmatched = new Map();
  for (const node of current.childNodes) {
    const key = keyOf(node);
    const withSameKey = unmatched.get(key) ?? [];
    withSameKey.push(node);
    unmatched.set(key, withSameKey);
  }

  let complete = true;
  /** @type {ChildNode[]} */
  const children = [];
  for (const wanted of [...next.childNodes]) {
    const match = unmatched.get(keyOf(wanted))?.shift();
    children.push(match ?? wanted);
    if (!match) continue;
    const updated = updateNode(match, wanted);
    if (!updated) complete = false;
  }

  for (const node of [...unmatched.values()].flat()) {
    if (hasSelection(node)) {
      complete = false;
    } else {
      node.remove();
    }
  }
  putInOrder(current, children);
  return complete;
}

/**
 * Makes node like wanted.
 * @param {ChildNode} node
 * @param {ChildNode} wanted
 * @returns {boolean} The same as morph.
 */
function updateNode(node, wanted) {
  if (node.isEqualNode(wanted)) return true;
  if (!(node instanceof Element && wanted instanceof Element)) {
    if (hasSelection(node)) return false;
    node.nodeValue = wanted.nodeValue;
    return true;
  }
  if (node.hasAttribute("data-keep")) return true;

  for (const name of node.getAttributeNames()) {
    // The attribute "open" is the user's doing, on a details element.
    if (!wanted.hasAttribute(name) && name !== "open") node.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  return morph(node, wanted);
}

/**
 * Gives parent these children, in this order. A node that is moved loses the
 * focus and the selection, so one that has them stays, and the others move around it.
 * @param {Element} parent
 * @param {ChildNode[]} children
 * @returns {void}
 */
function putInOrder(parent, children) {
  let position = parent.firstChild;
  for (const node of children) {
    if (node === position || mustStay(parent, node)) {
      position = node.nextSibling;
    } else {
      parent.insertBefore(node, position);
    }
  }
}

/**
 * Reports whether node is already a child of parent, and has the focus or the selection.
 * @param {Element} parent
 * @param {ChildNode} node
 * @returns {boolean}
 */
function mustStay(parent, node) {
  if (node.parentNode !== parent) return false;
  return node.contains(document.activeElement) || hasSelection(node);
}
