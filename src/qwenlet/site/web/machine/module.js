// Chooses the WebAssembly module that suits this browser, and starts it with its memory and its threads.
/** @import { Exports, MachineOptions, Manifest, Read } from "./types.js" */
import { QwenletError } from "../errors.js";
import { internal, outOfMemory } from "./errors.js";

const PAGE_BYTES = 1 << 16;
const TRIAL_PAGES = 64; // hold the module's stack and data
const MOST_THREADS = 64;
// In a module's bytes, the import of its memory: two names, each after its length, and the kind. Its flags follow.
const MEMORY_IMPORT = new TextEncoder().encode("\x03env\x06memory\x02");
const SHARED_FLAG = 2;

/**
 * The functions of csrc/wasm/host.h.
 * @param {WebAssembly.Memory} memory
 * @param {{ out_of_memory?: () => never, start_thread?: (body: number, stack_end: number) => void }} [own]
 * @returns {WebAssembly.Imports}
 */
export function importsFor(memory, own = {}) {
  const unexpected = () => {
    throw internal("a thread did what only the first may");
  };
  const host = {
    /** @param {number} address */
    refuse(address) {
      const bytes = new Uint8Array(memory.buffer, address >>> 0);
      throw internal(String.fromCharCode(...bytes.subarray(0, bytes.indexOf(0))));
    },
    out_of_memory: unexpected,
    start_thread: unexpected,
    seconds: () => performance.now() / 1000,
    exp: Math.exp,
    log2: Math.log2,
    log1p: Math.log1p,
    ...own,
  };
  return { env: { memory }, host };
}

/**
 * @param {WebAssembly.Module} module
 * @param {WebAssembly.Imports} imports
 */
export async function instantiate(module, imports) {
  const instance = await WebAssembly.instantiate(module, imports);
  return /** @type {Exports} */ (/** @type {unknown} */ (instance.exports));
}

/**
 * @param {Manifest["machine"]} description
 * @param {Read} read
 * @param {MachineOptions} options
 */
export async function startModule(description, read, options) {
  const wanted = numThreads(options.threads);
  const shared = wanted > 1;
  const out_of_memory = () => {
    throw outOfMemory(description.text.pieces.reduce((sum, piece) => sum + piece.size, 0));
  };
  /** @param {number} num_pages */
  const newMemory = (num_pages) => {
    try {
      return new WebAssembly.Memory({ initial: num_pages, maximum: num_pages, shared });
    } catch {
      return out_of_memory();
    }
  };
  const { name, module } = await chooseModule(description, read, options.kernels, shared, () => newMemory(TRIAL_PAGES));
  // Pages cost nothing until they are touched. A memory that grew would have to be announced to running threads.
  const memory = newMemory(Math.ceil(description.most_bytes / PAGE_BYTES));
  /** @type {Worker[]} */
  const waiting = [];
  /** @type {(body: number, stack_end: number) => void} */
  const start_thread = (body, stack_end) => waiting.pop()?.postMessage({ body, stack_end });
  const exports = await instantiate(module, importsFor(memory, { out_of_memory, start_thread }));
  const started = await Promise.all(Array.from({ length: wanted - 1 }, () => startWorker(module, memory)));
  const workers = started.filter((worker) => worker !== null);
  waiting.push(...workers);
  return { name, memory, exports, workers };
}

/**
 * By default half of the cores: the others are mostly slow ones, or second threads of the same cores.
 * @param {number | undefined} asked
 */
function numThreads(asked) {
  if (!globalThis.crossOriginIsolated || typeof Worker === "undefined") return 1;
  const cores = navigator.hardwareConcurrency;
  const usual = Math.min(Math.max(Math.floor(cores / 2), Math.min(cores, 4)), 8);
  return Math.min(Math.max(Math.floor(asked ?? usual) || 1, 1), MOST_THREADS);
}

/**
 * The first module whose instructions the browser has, and whose arithmetic suits the processor.
 * @param {Manifest["machine"]} description
 * @param {Read} read
 * @param {string | undefined} only
 * @param {boolean} shared
 * @param {() => WebAssembly.Memory} trialMemory
 */
async function chooseModule(description, read, only, shared, trialMemory) {
  for (const { name, piece } of typeof WebAssembly === "object" ? description.modules : []) {
    if (only && name !== only) continue;
    const bytes = new Uint8Array(await read(piece));
    if (!shared) unshareMemory(bytes);
    if (!WebAssembly.validate(bytes)) continue;
    const module = await WebAssembly.compile(bytes);
    if (only || (await instantiate(module, importsFor(trialMemory()))).suits_processor()) return { name, module };
  }
  throw new QwenletError(
    "browser",
    "This browser lacks WebAssembly with SIMD, or has it turned off. Use a current Chrome, Firefox or Safari.",
  );
}

/**
 * Changes a module to take an ordinary memory. Its atomic instructions work on that too.
 * @param {Uint8Array} bytes
 */
function unshareMemory(bytes) {
  const start = bytes.findIndex((_, at) => MEMORY_IMPORT.every((byte, index) => bytes[at + index] === byte));
  const flags = start + MEMORY_IMPORT.length;
  bytes[flags] = (bytes[flags] ?? 0) & ~SHARED_FLAG;
}

/**
 * Resolves when the worker is ready to run a thread, or with null if it cannot be: the others then do its share.
 * @param {WebAssembly.Module} module
 * @param {WebAssembly.Memory} memory
 * @returns {Promise<Worker | null>}
 */
function startWorker(module, memory) {
  return new Promise((resolve) => {
    const worker = new Worker(new URL("./thread.js", import.meta.url), { type: "module" });
    /** @param {boolean} ready */
    const settle = (ready) => {
      if (!ready) worker.terminate();
      resolve(ready ? worker : null);
    };
    worker.onmessage = (event) => settle(event.data);
    worker.onerror = (event) => {
      event.preventDefault();
      settle(false);
    };
    worker.postMessage({ module, memory });
  });
}
