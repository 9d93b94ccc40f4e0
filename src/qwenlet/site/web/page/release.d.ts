declare const RELEASE: import("./worker-types.js").Release;
