// Small helpers for building the page.

/** @param {string} id */
export function byId(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/** @param {string} id of a field or a list of options */
export function inputById(id) {
  return /** @type {HTMLInputElement} */ (byId(id));
}

/** @param {string} id */
export function dialogById(id) {
  return /** @type {HTMLDialogElement} */ (byId(id));
}

/**
 * Children that are null or false are left out.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<HTMLElementTagNameMap[Tag]>} properties
 * @param {...(Node | string | false | null | undefined)} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(.../** @type {(Node | string)[]} */ (children.filter(Boolean)));
  return node;
}

/**
 * @param {string} label
 * @param {(event: MouseEvent) => unknown} onclick
 */
export function button(label, onclick, className = "") {
  return element("button", { type: "button", onclick, className }, label);
}

/**
 * A button that shows one of the pictures in icons.css.
 * @param {string} icon
 * @param {string} label
 * @param {(event: MouseEvent) => unknown} onclick
 */
export function iconButton(icon, label, onclick) {
  return element("button", { type: "button", onclick, className: `icon ${icon}`, ariaLabel: label, title: label });
}

/**
 * Sets a node's text only if it differs, which spares the layout and any selection in it.
 * @param {Node} node
 * @param {string} text
 */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/**
 * @param {HTMLElement} node
 * @param {boolean} hidden
 */
export function setHidden(node, hidden) {
  if (node.hidden !== hidden) node.hidden = hidden;
}

/**
 * Makes these the children of a node, and leaves alone those that are already in place.
 * @param {Element} parent
 * @param {Element[]} children
 */
export function setChildren(parent, children) {
  const wanted = new Set(children);
  for (const child of [...parent.children]) {
    if (!wanted.has(child)) child.remove();
  }
  let next = parent.firstElementChild;
  for (const child of children) {
    if (child === next) next = next.nextElementSibling;
    else parent.insertBefore(child, next);
  }
}

/** @param {Node} node */
export function holdsSelection(node) {
  const selection = getSelection();
  return selection !== null && !selection.isCollapsed && selection.containsNode(node, true);
}

export function hasKeyboard() {
  return !matchMedia("(pointer: coarse)").matches;
}

/**
 * Whether a key press means Send. On a phone Enter starts a line, and in an input method it picks a word.
 * @param {KeyboardEvent} event
 */
export function isSendKey(event) {
  const composing = event.isComposing || event.keyCode === 229; // Safari ends the composition first
  if (event.key !== "Enter" || event.shiftKey || composing) return false;
  return hasKeyboard() || event.ctrlKey || event.metaKey;
}

/**
 * Makes a text box as tall as its text, in browsers that do not do so themselves.
 * @param {HTMLElement} box
 */
export function fitHeight(box) {
  if (CSS.supports("field-sizing", "content")) return;
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight}px`;
}

/** Moves to the message box, unless that would raise a phone's keyboard. */
export function focusInput() {
  if (hasKeyboard()) byId("input").focus();
}

/**
 * Says something to users of screen readers.
 * @param {string} text
 */
export function announce(text) {
  byId("announcer").textContent = text;
}

/**
 * @param {number} count
 * @param {string} noun
 */
export function plural(count, noun) {
  return `${count.toLocaleString()} ${noun}${count === 1 ? "" : "s"}`;
}

/**
 * @param {BlobPart} blob
 * @param {string} name
 */
export function download(blob, name) {
  const href = URL.createObjectURL(new Blob([blob], { type: "application/octet-stream" })); // never shown as a page
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
