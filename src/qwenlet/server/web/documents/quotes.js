// The dialog that shows a quote on its page.

import { PageViewer, remembering } from "../pages/viewer.js";
import { call } from "../server/api.js";
import { byId, setText } from "../view/dom.js";

/** @import { Citation, PageAddress } from "../pages/types.js" */
/** @import { Quote } from "./types.js" */

const NOT_FOUND = "The quote is not in this file's text now. The file may have changed, or this page may be a scan.";

/** @type {PageViewer | undefined} */
let viewer;
let numOpenings = 0;

/**
 * @param {Quote} quote
 * @param {Promise<unknown>} upload that gives the server the quote's file
 */
export async function openQuote(quote, upload) {
  const opening = ++numOpenings;
  const dialog = /** @type {HTMLDialogElement} */ (byId("source"));
  const file = { name: quote.name, digest: quote.digest };
  const cited = { quote: quote.quote, before: quote.before, page: quote.page, attachment: quote.attachment };
  /** @type {Promise<{ pages: PageAddress[], citation: Citation | null }>} */
  const outline = upload.then(() => call("web/documents/outline", { ...file, cited }));
  const source = remembering({
    outline: async () => (await outline).pages,
    page: ({ part, index }) => call("web/documents/page", { ...file, part, index }),
  });
  viewer ??= new PageViewer(byId("source-pages"));
  setText(byId("source-title"), quote.name);
  setText(byId("source-summary"), "Reading…");
  byId("source-pages").ariaBusy = "true";
  byId("source-close").onclick = () => dialog.close();
  dialog.showModal();

  const found = await outline.catch(() => null); // the viewer shows the error
  if (opening !== numOpenings) return;
  setText(byId("source-summary"), found && !found.citation ? NOT_FOUND : quote.place);
  byId("source-pages").ariaBusy = null;
  const hints = quote.before.split(/\s+/).filter(Boolean);
  await viewer.show(source, found?.citation ?? { quote: null, page: quote.page, box: null }, hints);
}
