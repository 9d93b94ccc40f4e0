// Starts the page. store/ keeps things in the browser, server/ talks to qwenlet, and view/ draws.
import { current, openFromAddress } from "./current.js";
import { startFolder } from "./documents/folder.js";
import { complain } from "./events.js";
import { commitRescued, rescueUnsaved } from "./store/changes.js";
import { adoptDraft, draftKey, draftOf } from "./store/drafts.js";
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

addEventListener("pagehide", () => {
  interruptAll();
  rescueUnsaved();
});
addEventListener("pageshow", (event) => {
  if (event.persisted) location.reload(); // it has slept through the other tabs' changes
});
addEventListener("unhandledrejection", (event) => complain(`That did not work: ${event.reason?.message}`));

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
startFolder(() => current.givenFiles().length + draftOf(draftKey(current)).files.length > 0);

try {
  await adoptDraft();
  await commitRescued();
  await migrateChats();
} catch (error) {
  complain(`The browser's storage cannot be used, so chats will not be saved: ${error?.message}`);
}
await openFromAddress();
