// One of the core's threads. It is sent the module and its memory, answers whether it is ready, and is sent its body.
/** @import { Exports } from "./types.js" */
import { importsFor, instantiate } from "./module.js";

self.onmessageerror = () => self.postMessage(false);
self.onmessage = async ({ data: { module, memory } }) => {
  const exports = await instantiate(module, importsFor(memory)).catch(() => null);
  if (exports) self.onmessage = ({ data }) => run(exports, data.body, data.stack_end);
  self.postMessage(exports !== null);
};

/**
 * @param {Exports} exports
 * @param {number} body
 * @param {number} stack_end
 */
function run(exports, body, stack_end) {
  exports.__stack_pointer.value = stack_end;
  try {
    exports.run_thread(body);
  } finally {
    exports.fail_thread(); // a thread ends only with its worker
  }
}
