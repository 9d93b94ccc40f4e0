// The switch for the served folder, and the line that says how far its index is.

import { on } from "../events.js";
import { setSetting } from "../store/settings.js";
import { byId, element, plural, setHidden, setText } from "../view/dom.js";
import { readFolder, wantsFolder } from "./searching.js";

/** @import { Folder } from "./types.js" */

const INDEXING_MS = 1000;
const IDLE_MS = 5000;

/** @param {Folder} folder */
function wordsFor({ name, indexing, files, done, fault }) {
  if (fault) return fault;
  if (!indexing) return `Answers are quoted from ${name}: ${plural(files, "file")}.`;
  return files ? `Indexing ${name}: ${done.toLocaleString()} of ${plural(files, "file")}` : `Opening ${name}…`;
}

/** @param {string[]} notices */
function drawNotices(notices) {
  const list = byId("folder-notices");
  setHidden(/** @type {HTMLElement} */ (list.parentElement), !notices.length);
  setText(byId("folder-lacks"), `${plural(notices.length, "notice")} about its files`);
  if (list.textContent !== notices.join("")) list.replaceChildren(...notices.map((line) => element("li", {}, line)));
}

/** @param {() => boolean} hasFiles whether the chat that is shown has files of its own */
export function startFolder(hasFiles) {
  /** @type {Folder | null} */
  let folder = null;
  let timer = 0;
  const button = /** @type {HTMLButtonElement} */ (byId("documents"));
  const bar = /** @type {HTMLProgressElement} */ (byId("folder-progress"));

  function draw() {
    setHidden(button, !folder);
    const isOn = Boolean(folder) && wantsFolder() && !hasFiles();
    setHidden(byId("folder"), !isOn);
    if (!folder) return;
    button.disabled = hasFiles();
    button.ariaPressed = `${isOn}`;
    button.title = button.disabled ? "This chat is about its own files" : `Answer from ${folder.name}, with quotes`;
    setText(byId("folder-words"), wordsFor(folder));
    byId("folder-words").className = folder.fault ? "fault" : "";
    setHidden(bar, !folder.indexing);
    bar.value = folder.done / Math.max(folder.files, 1);
    drawNotices(folder.notices);
  }

  async function read() {
    if (!(folder && document.hidden)) folder = await readFolder().catch(() => folder);
    draw();
    clearTimeout(timer);
    if (folder) timer = setTimeout(read, folder.indexing ? INDEXING_MS : IDLE_MS);
  }

  button.onclick = () => setSetting("documents", wantsFolder() ? "off" : "");
  on("models", read);
  on(["opened", "chat", "draft", "settings"], draw);
}
