// Messages between the tabs that have this page open.
import { PREFIX } from "./names.js";

/** @import { TabMessages } from "../types.js" */

const channel = new BroadcastChannel(PREFIX);

/**
 * @template {keyof TabMessages} Kind
 * @param {Kind} kind
 * @param {TabMessages[Kind]} detail
 */
export function tellTabs(kind, detail) {
  channel.postMessage({ kind, detail });
}

/**
 * @template {keyof TabMessages} Kind
 * @param {Kind} kind
 * @param {(detail: TabMessages[Kind]) => unknown} listener
 */
export function onTabs(kind, listener) {
  channel.addEventListener("message", ({ data }) => {
    if (data.kind === kind) listener(data.detail);
  });
}
