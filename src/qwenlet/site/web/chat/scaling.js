// Scales a picture as Pillow's bicubic filter does, to the same bytes.
// A canvas's own scaling differs from browser to browser, and can drop thin print.

/** @typedef {{ data: Uint8ClampedArray<ArrayBuffer>, width: number, height: number }} Pixels RGBA */

const STRIP_PIXELS = 1 << 20; // of a photo are on a canvas at a time
const WEIGHT_BITS = 22;

/** @param {number} offset */
function bicubic(offset) {
  const x = Math.abs(offset);
  if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
  return x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
}

/**
 * For each pixel of a scaled line, the first pixel that it is made from, and the weights from there on.
 * @param {number} from
 * @param {number} to
 */
function filters(from, to) {
  const scale = from / to;
  const spread = Math.max(scale, 1);
  return Array.from({ length: to }, (_, index) => {
    const centre = (index + 0.5) * scale;
    const first = Math.max(Math.trunc(centre - 2 * spread + 0.5), 0);
    const length = Math.min(Math.trunc(centre + 2 * spread + 0.5), from) - first;
    const weights = Array.from({ length }, (_, tap) => bicubic((first + tap - centre + 0.5) * (1 / spread)));
    const total = weights.reduce((sum, weight) => sum + weight);
    return { first, weights: Int32Array.from(weights, (w) => (w / total) * 2 ** WEIGHT_BITS + Math.sign(w) / 2) };
  });
}

/**
 * Scales each row of some pixels, and writes it as a column. Doing that twice scales a picture both ways.
 * @param {Pixels} source
 * @param {Pixels} target as high as the rows become long
 * @param {number} firstColumn of the target
 * @param {ReturnType<typeof filters>} taps
 */
function scaleRowsIntoColumns({ data, width, height }, target, firstColumn, taps) {
  const half = 1 << (WEIGHT_BITS - 1);
  for (let row = 0; row < height; row++) {
    let out = 4 * (firstColumn + row);
    for (const { first, weights } of taps) {
      let red = half;
      let green = half;
      let blue = half;
      for (let tap = 0, at = 4 * (row * width + first); tap < weights.length; tap++, at += 4) {
        const weight = weights[tap] ?? 0;
        red += weight * (data[at] ?? 0);
        green += weight * (data[at + 1] ?? 0);
        blue += weight * (data[at + 2] ?? 0);
      }
      target.data[out] = red >> WEIGHT_BITS;
      target.data[out + 1] = green >> WEIGHT_BITS;
      target.data[out + 2] = blue >> WEIGHT_BITS;
      out += 4 * target.width;
    }
  }
}

/**
 * @param {number} width
 * @param {number} height
 * @returns {Pixels}
 */
function blank(width, height) {
  return { data: new Uint8ClampedArray(4 * width * height), width, height };
}

/**
 * A bitmap's pixels on white, at a size.
 * @param {ImageBitmap} bitmap
 * @param {{ width: number, height: number }} size
 */
export function scaled(bitmap, size) {
  const stripRows = Math.min(Math.ceil(STRIP_PIXELS / bitmap.width), bitmap.height);
  const canvas = new OffscreenCanvas(bitmap.width, stripRows).getContext("2d", { willReadFrequently: true });
  if (!canvas) throw new Error("There is no canvas.");
  canvas.fillStyle = "white";
  const turned = blank(bitmap.height, size.width);
  const across = filters(bitmap.width, size.width);
  for (let top = 0; top < bitmap.height; top += stripRows) {
    canvas.fillRect(0, 0, bitmap.width, stripRows);
    canvas.drawImage(bitmap, 0, -top);
    const strip = canvas.getImageData(0, 0, bitmap.width, Math.min(stripRows, bitmap.height - top));
    scaleRowsIntoColumns(strip, turned, top, across);
  }
  const pixels = blank(size.width, size.height);
  scaleRowsIntoColumns(turned, pixels, 0, filters(bitmap.height, size.height));
  return pixels;
}
