// The web chat on a site, where the model runs in the browser.
import { complain } from "./events.js";
import { checkModel } from "./model.js";
import { startPanel } from "./panel.js";
import { startChat } from "./start.js";
import { tabProvider } from "./tab-provider.js";

/** @param {string | null} notice about the page's installation */
export async function startSite(notice) {
  document.documentElement.dataset.site = "open";
  startPanel();
  checkModel();
  await startChat(tabProvider);
  if (notice && isSecureContext) complain(notice); // otherwise the panel says what is wrong
}
