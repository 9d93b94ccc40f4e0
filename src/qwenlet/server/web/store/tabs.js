// Messages between the tabs that have this page open.
import { PREFIX } from "./database.js";

const channel = new BroadcastChannel(PREFIX);

export function tellTabs(kind, detail) {
  channel.postMessage({ kind, detail });
}

export function onTabs(kind, listener) {
  channel.addEventListener("message", ({ data }) => {
    if (data.kind === kind) listener(data.detail);
  });
}
