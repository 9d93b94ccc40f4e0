// The web chat of `qwenlet serve`.
import { current } from "./current.js";
import { startFolder } from "./documents/folder.js";
import { serverProvider } from "./server/provider.js";
import { startChat } from "./start.js";
import { draftKey, draftOf } from "./store/drafts.js";

startFolder(() => current.givenFiles().length + draftOf(draftKey(current)).files.length > 0);
await startChat(serverProvider);
