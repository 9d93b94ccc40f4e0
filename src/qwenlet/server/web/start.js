// Starts the chat. store/ keeps things in the browser, a provider runs the models, and view/ draws.
import { openFromAddress } from "./current.js";
import { messageOf } from "./errors.js";
import { complain } from "./events.js";
import { setProvider } from "./provider.js";
import { commitRescued, rescueUnsaved } from "./store/changes.js";
import { adoptDraft } from "./store/drafts.js";
import { migrateChats } from "./store/migration.js";
import { startBanner } from "./view/banner.js";
import { startComposer } from "./view/composer.js";
import { startFileViewer } from "./view/file-viewer.js";
import { startHeader } from "./view/header.js";
import { startIntake } from "./view/intake.js";
import { startMeter } from "./view/meter.js";
import { startSettings } from "./view/settings-dialog.js";
import { startShortcuts } from "./view/shortcuts.js";
import { startSidebar } from "./view/sidebar.js";
import { startTranscript } from "./view/transcript.js";
import { startTransfer } from "./view/transfer.js";
import { startWelcome } from "./view/welcome.js";
import { interruptAll } from "./writing.js";

/** @import { Provider } from "./types.js" */

addEventListener("pagehide", () => {
  interruptAll();
  rescueUnsaved();
});
addEventListener("pageshow", (event) => {
  if (event.persisted) location.reload(); // it has slept through the other tabs' changes
});
addEventListener("unhandledrejection", (event) => complain(`That did not work: ${event.reason?.message}`));

/** @param {Provider} provider */
export async function startChat(provider) {
  setProvider(provider);
  startBanner();
  startSettings();
  startHeader();
  startSidebar();
  startTransfer();
  startWelcome();
  startTranscript();
  startComposer();
  startIntake();
  startMeter();
  startFileViewer();
  startShortcuts();

  try {
    await adoptDraft();
    await commitRescued();
    await migrateChats();
  } catch (error) {
    complain(`The browser's storage cannot be used, so chats will not be saved: ${messageOf(error)}`);
  }
  await openFromAddress();
}
