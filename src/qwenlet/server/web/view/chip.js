// An attached file, as a thumbnail and a name. A click shows what the model is given.
import { loadFile } from "../store/files.js";
import { element } from "./dom.js";
import { openFileViewer } from "./file-viewer.js";

/** @import { AttachedFile } from "../types.js" */

// A long chat's files are read only when they are scrolled to.
/** @type {WeakMap<Element, () => unknown>} */
const loaders = new WeakMap();
const observer = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    if (!isIntersecting) continue;
    observer.unobserve(target);
    loaders.get(target)?.();
  }
});

/**
 * Replaces the icon by a thumbnail, if this browser can show the file.
 * @param {AttachedFile} file
 * @param {HTMLElement} icon
 */
async function showThumbnail(file, icon) {
  const blob = await loadFile(file.id);
  if (!blob) return;
  const src = URL.createObjectURL(blob);
  const media = file.kind === "image" ? element("img", { src, alt: "" }) : element("video", { src, muted: true });
  const release = () => URL.revokeObjectURL(src);
  media.addEventListener("error", release);
  media.addEventListener(file.kind === "image" ? "load" : "loadeddata", () => {
    icon.replaceWith(media);
    release();
  });
}

export class Chip {
  #detail = element("small");

  /**
   * `action` is a button to put at its end.
   * @param {AttachedFile} file
   * @param {HTMLElement} action
   */
  constructor(file, action) {
    const icon = element("span", { className: `icon ${file.kind}` });
    const label = element("span", { className: "label" }, element("span", {}, file.name), this.#detail);
    const onclick = () => openFileViewer(file);
    const opener = element("button", { type: "button", className: "open", title: file.name, onclick }, icon, label);
    this.element = element("div", { className: "attachment" }, opener, action);
    if (file.kind === "file") return;
    loaders.set(icon, () => showThumbnail(file, icon));
    observer.observe(icon);
  }

  /**
   * @param {string} state
   * @param {string} detail
   */
  describe(state, detail) {
    this.element.dataset.state = state;
    this.#detail.textContent = detail;
  }
}
