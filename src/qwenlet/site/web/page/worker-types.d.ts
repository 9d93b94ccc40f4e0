/** What install.js asks of the service worker. It gets a WorkerAnswer, or `{ failure }` with a message. */
export type WorkerRequest = { kind: "take-over" } | { kind: "keep"; addresses: string[] };

/** What site/page.py writes at the top of the service worker. */
export interface Release {
  version: string;
  /** The hash of each file, by its path. That of index.html is empty, since hosts add to pages. */
  files: Record<string, string>;
}

/** Whether the page would now be served otherwise than it was. A new release is "blocked" by another tab. */
export type WorkerAnswer = "changed" | "unchanged" | "blocked";
