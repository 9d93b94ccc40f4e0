// What a site adds to the chat: the panel about the model's download, and Install and Delete in the settings.
import { complain } from "./events.js";
import { changes, checkModel, deleteModel, downloadModel, state } from "./model.js";
import { button, byId, dialogById, element, setChildren, setHidden, setText } from "./view/dom.js";

/** @import { Status } from "../types.js" */
/** @typedef {{ words: string, actions?: HTMLElement[] }} Content */

const words = element("span");
const bar = element("progress", { ariaLabel: "The model's progress" });
const actions = element("div", { className: "actions" });
const panel = element("section", { id: "model-panel", ariaLabel: "The model", hidden: true }, words, actions, bar);

const downloadButton = button("Download", downloadModel, "primary");
const resumeButton = button("Resume", downloadModel, "primary");
const updateButton = button("Update", downloadModel, "primary");
const laterButton = button("Later", putOffUpdate);
const cancelButton = button("Cancel", checkModel);
const retryButton = button("Try again", checkModel, "primary");
const deleteButton = button("Delete the model", askToDelete);
const storage = element("span");

let isUpdatePutOff = false;
/** @type {Promise<WakeLockSentinel | undefined> | undefined} */
let wakeLock;

/** @param {number} bytes */
function size(bytes) {
  if (bytes >= 1e9) return `${(bytes / 1e9).toFixed(2)} GB`;
  return `${(bytes / 1e6).toFixed(bytes && bytes < 1e7 ? 1 : 0)} MB`;
}

/**
 * @param {Status} status
 * @returns {Content}
 */
function offer({ name, state, total_bytes, missing_bytes }) {
  if (state === "partial") {
    return { words: `${name} is partly downloaded: ${size(missing_bytes)} are left.`, actions: [resumeButton] };
  }
  const question = `To chat, download ${name} (${size(total_bytes)}). It stays in this browser, and works offline.`;
  return { words: question, actions: [downloadButton] };
}

/** @returns {Content | null} */
function contentOf() {
  const { phase, status, progress, fault = "" } = state;
  switch (phase) {
    case "checking":
      return { words: "Looking for the model…" };
    case "missing":
      return status ? offer(status) : null;
    case "waiting":
      return { words: "Waiting for another tab, which is loading the model…" };
    case "downloading": {
      const amounts = `${size(progress?.done_bytes ?? 0)} of ${size(progress?.total_bytes ?? 0)}`;
      return { words: `Downloading: ${amounts}`, actions: [cancelButton] };
    }
    case "loading":
      return { words: "Starting the model…" };
    case "failed":
      return { words: fault, actions: [status?.state === "partial" ? resumeButton : retryButton] };
    case "ready":
      if (status?.state !== "outdated" || isUpdatePutOff) return null;
      return {
        words: `There is a new version of the model (${size(status.missing_bytes)}).`,
        actions: [laterButton, updateButton],
      };
  }
}

function draw() {
  const { phase, progress, status } = state;
  const content = contentOf();
  setHidden(panel, !content);
  panel.dataset.phase = phase;
  panel.className = phase === "failed" ? "ending bad" : "ending";
  words.role = phase === "downloading" ? null : "status"; // a screen reader is not told of each megabyte
  setText(words, content?.words ?? "");
  setChildren(actions, content?.actions ?? []);
  setHidden(bar, !progress?.total_bytes);
  if (progress?.total_bytes) bar.value = progress.done_bytes / progress.total_bytes;
  const stored = status?.stored_bytes ?? 0;
  setText(storage, stored ? `The model takes ${size(stored)} in this browser.` : "The model is not stored here.");
  setHidden(deleteButton, !stored && phase !== "failed");
}

/** A phone whose screen goes dark stops the download. The browser ends the lock whenever the page is hidden. */
function keepAwake() {
  if (state.phase === "downloading" && !document.hidden) {
    wakeLock ??= navigator.wakeLock?.request().catch(() => undefined);
    return;
  }
  wakeLock?.then((lock) => lock?.release());
  wakeLock = undefined;
}

function onChange() {
  draw();
  keepAwake();
  if (state.model?.notices.length) complain(state.model.notices.join(" "));
}

function putOffUpdate() {
  isUpdatePutOff = true;
  draw();
}

function askToDelete() {
  if (!confirm("Delete the model from this browser? Your chats stay, and you can download it again.")) return;
  dialogById("settings").close();
  deleteModel();
}

/** Only some browsers let a page offer this. The others have it in their menus. */
function installButton() {
  const install = element("button", { type: "button", hidden: true }, "Install as an app");
  addEventListener("beforeinstallprompt", (event) => {
    install.hidden = false;
    install.onclick = () => {
      install.hidden = true;
      /** @type {Event & { prompt(): unknown }} */ (event).prompt();
    };
  });
  return install;
}

export function startPanel() {
  byId("composer").before(panel);
  const row = element("div", { id: "model-storage", className: "wide" }, storage, installButton(), deleteButton);
  byId("settings").querySelector("footer")?.before(row);
  setText(byId("welcome-words"), "The model runs in this browser. Nothing that you type leaves this device.");
  changes.addEventListener("change", onChange);
  document.addEventListener("visibilitychange", keepAwake);
}
