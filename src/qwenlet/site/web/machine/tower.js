// Runs a picture through the vision tower, as `encode` does in model/vision.py.
/** @import { Core, Programs } from "./core.js" */
/** @import { Image, Picture, VisionPart } from "./types.js" */

const PATCH = 16; // pixels on a side. A token is 2 x 2 patches
const PATCH_VALUES = 3 * 2 * PATCH * PATCH; // by colour, frame, row and column. A still image fills both frames
const SLICE_ROWS = 256; // patches in one call, which cannot be interrupted

/**
 * Pauses after each slice of work.
 * @param {Core} core
 * @param {Programs} programs
 * @param {VisionPart} part
 * @param {Image} image
 * @returns {Generator<void, Picture>}
 */
export function* encode(core, programs, part, image) {
  const { width, head_size } = part;
  const rows = image.height / (2 * PATCH);
  const cols = image.width / (2 * PATCH);
  const num_patches = 4 * rows * cols;
  const x = new Float32Array(num_patches * width);
  const frequencies = Array.from({ length: head_size / 4 }, (_, i) =>
    Math.fround(part.rope_base ** ((-4 * i) / head_size)),
  );
  const rotation = new Float32Array(num_patches * head_size);
  for (let patch = 0; patch < num_patches; patch++) {
    rotate(rowOf(rotation, head_size, patch), placeOf(patch, cols), frequencies);
  }
  const slices = Array.from({ length: Math.ceil(num_patches / SLICE_ROWS) }, (_, index) => ({
    first: index * SLICE_ROWS,
    count: Math.min(SLICE_ROWS, num_patches - index * SLICE_ROWS),
  }));
  const pages = Array.from({ length: Math.ceil(num_patches / part.page_tokens) }, () => core.allocate(part.page_bytes));

  /** @type {(name: string, num_tokens: number, start?: number) => (index: number) => Float32Array} */
  const run = (name, num_tokens, start = 0) =>
    programs.run(name, { start, num_tokens, prefill: true, pages, state: 0 });
  /** @type {(slot: number, from: Float32Array, size: number, first: number, count: number) => void} */
  const give = (slot, from, size, first, count) =>
    programs.setInput(slot, count, size, (row, index) => row.set(rowOf(from, size, first + index)));
  /** @type {(output: (index: number) => Float32Array, first: number, count: number) => void} */
  const keep = (output, first, count) => {
    for (let index = 0; index < count; index++) x.set(output(index), (first + index) * width);
  };

  try {
    for (const { first, count } of slices) {
      programs.setInput(0, count, PATCH_VALUES, (row, index) => cutPatch(row, image, placeOf(first + index, cols)));
      programs.setInput(1, count, width, (row, index) =>
        blend(row, core, part, placeOf(first + index, cols), rows, cols),
      );
      keep(run("embed", count), first, count);
      yield;
    }
    for (let layer = 0; layer < part.num_layers; layer++) {
      // Every patch's keys and values must be there before any patch attends.
      for (const stage of ["write", "read"]) {
        for (const { first, count } of slices) {
          give(0, x, width, first, count);
          give(1, rotation, head_size, first, count);
          const output = run(`${stage} ${layer}`, count, stage === "write" ? first : num_patches);
          if (stage === "read") keep(output, first, count);
          yield;
        }
      }
    }
    let embeddings = null;
    for (const { first, count } of slices) {
      give(0, x, width, first, count);
      keep(run("norm", count), first, count);
      give(0, x, 4 * width, first / 4, count / 4);
      const merged = run("merge", count / 4);
      const text_width = merged(0).length;
      embeddings ??= new Float32Array(rows * cols * text_width);
      for (let token = 0; token < count / 4; token++) embeddings.set(merged(token), (first / 4 + token) * text_width);
      yield;
    }
    return { rows, cols, embeddings: embeddings ?? new Float32Array() };
  } finally {
    for (const page of pages) core.free(page);
  }
}

/**
 * @param {Float32Array} values
 * @param {number} size
 * @param {number} index
 */
function rowOf(values, size, index) {
  return values.subarray(index * size, (index + 1) * size);
}

/**
 * A patch's row and column. They are counted token by token, and within a token row by row.
 * @param {number} patch
 * @param {number} cols Of tokens.
 * @returns {[number, number]}
 */
function placeOf(patch, cols) {
  const token = patch >> 2;
  return [2 * Math.floor(token / cols) + ((patch >> 1) & 1), 2 * (token % cols) + (patch & 1)];
}

/**
 * @param {Float32Array} values
 * @param {Image} image
 * @param {[number, number]} place
 */
function cutPatch(values, { data, width }, [row, col]) {
  const area = PATCH * PATCH;
  for (let pixel = 0; pixel < area; pixel++) {
    const at = 4 * ((row * PATCH + Math.floor(pixel / PATCH)) * width + col * PATCH + (pixel % PATCH));
    for (let colour = 0; colour < 3; colour++) {
      const value = (data[at + colour] ?? 0) / 127.5 - 1;
      values[2 * colour * area + pixel] = value;
      values[(2 * colour + 1) * area + pixel] = value;
    }
  }
}

/**
 * Writes cosines, then sines. Half of a head's pairs turn with a patch's row, and half with its column.
 * @param {Float32Array} rotation
 * @param {[number, number]} place
 * @param {number[]} frequencies
 */
function rotate(rotation, place, frequencies) {
  const angles = place.flatMap((position) => frequencies.map((frequency) => Math.fround(position * frequency)));
  rotation.set([...angles.map(Math.cos), ...angles.map(Math.sin)]);
}

/**
 * Interpolates the table of position embeddings, stretched corner to corner over the patches.
 * @param {Float32Array} embedding
 * @param {Core} core
 * @param {VisionPart} part
 * @param {[number, number]} place
 * @param {number} rows Of tokens.
 * @param {number} cols
 */
function blend(embedding, core, { position_table, table_side, width }, [row, col], rows, cols) {
  const table = core.floats(core.bytes(position_table).byteOffset, table_side * table_side * width);
  /** @type {(position: number, num_tokens: number) => [number, number][]} The two neighbours, with their shares. */
  const around = (position, num_tokens) => {
    const exact = (position * (table_side - 1)) / (2 * num_tokens - 1);
    const before = Math.min(Math.floor(exact), table_side - 2);
    return [
      [before, 1 - (exact - before)],
      [before + 1, exact - before],
    ];
  };
  embedding.fill(0);
  for (const [y, down] of around(row, rows)) {
    for (const [x, right] of around(col, cols)) {
      rowOf(table, width, y * table_side + x).forEach((value, index) => {
        embedding[index] = (embedding[index] ?? 0) + value * down * right;
      });
    }
  }
}
