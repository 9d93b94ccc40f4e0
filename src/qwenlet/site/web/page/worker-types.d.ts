/** What install.js asks of the service worker. The answer is a boolean, or the message of a failure. */
export type WorkerRequest = { kind: "take-over" } | { kind: "keep"; addresses: string[] };

/** What site/page.py writes at the top of the service worker. */
export interface Release {
  version: string;
  /** The hash of each file, by its path. That of index.html is empty, since hosts add to pages. */
  files: Record<string, string>;
}
