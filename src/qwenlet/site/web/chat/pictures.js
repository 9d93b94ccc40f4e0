// Pictures, upright, on white and at a size of whole tokens. It follows media/images.py and media/sizing.py.

/** @import { Picture } from "../machine/types.js" */
/** @import { Pixels } from "./scaling.js" */
/** @import { Attachment, ChatRequest, Manifest } from "./types.js" */
import { refusal } from "../errors.js";
import { sha256 } from "../store/pieces.js";
import { scaled } from "./scaling.js";

/**
 * @typedef {object} SeenPicture
 * @property {number} id negative; it stands for the picture's tokens, so that pictures are told apart as words are
 * @property {Pixels} pixels
 * @property {number} numTokens
 * @property {boolean} isAnimated
 * @property {Picture} [encoded] once the vision tower has seen it
 */

const TOKEN_SIDE = 32;
const TOKEN_PIXELS = TOKEN_SIDE ** 2;
const IMAGES_PER_CONTEXT = 8; // however detailed, this many fit
const HEAD_BYTES = 4096;
const ANIMATION = /^(?:GIF8.*NETSCAPE2|.PNG.*acTL|RIFF.{4}WEBPVP8X.*ANIM|.{4}ftypavis)/s; // as a file's head declares it

/**
 * The least and the most pixels that a picture is given.
 * @param {Manifest} manifest
 * @param {number | undefined} imageTokens
 * @param {string | undefined} detail it can lower `imageTokens`, and never raises it
 * @returns {[number, number]}
 */
export function pixelBounds({ vision, context, chat: { limits } }, imageTokens, detail) {
  const [publishedLeast, publishedMost] = vision?.image_pixels ?? [0, 0];
  const detailed = limits.detail_tokens[detail ?? ""];
  let tokens = imageTokens;
  if (detailed && (!tokens || detail === "low")) {
    tokens = Math.min(detailed, tokens ?? Math.max(Math.floor(context / IMAGES_PER_CONTEXT), limits.image_tokens));
  }
  const asked = tokens ? tokens * TOKEN_PIXELS : Math.min(limits.image_tokens * TOKEN_PIXELS, publishedMost);
  const most = Math.min(asked, (vision?.most_tokens ?? 0) * TOKEN_PIXELS);
  return [Math.min(publishedLeast, Math.floor(most / 4)), most];
}

/** @param {number} value */
function roundedToEven(value) {
  return value % 1 === 0.5 ? 2 * Math.round(value / 2) : Math.round(value);
}

/**
 * A size of whole tokens on each side, with no padding, and with its pixels within the bounds.
 * @param {number} width
 * @param {number} height
 * @param {[number, number]} bounds
 */
export function fitted(width, height, [least, most]) {
  const area = width * height;
  const roundedArea = roundedToEven(width / TOKEN_SIDE) * roundedToEven(height / TOKEN_SIDE) * TOKEN_PIXELS;
  /** @param {number} side */
  const tokensAlong = (side) => {
    if (roundedArea > most) return Math.max(1, Math.floor(side / Math.sqrt(area / most) / TOKEN_SIDE));
    if (roundedArea < least) return Math.ceil((side * Math.sqrt(least / area)) / TOKEN_SIDE);
    return roundedToEven(side / TOKEN_SIDE);
  };
  return { width: tokensAlong(width) * TOKEN_SIDE, height: tokensAlong(height) * TOKEN_SIDE };
}

/**
 * Decodes a picture to the pixels that the model sees.
 * @param {Attachment} attachment
 * @param {[number, number]} bounds
 * @param {number} maxAspect
 */
export async function readPicture({ source, name }, bounds, maxAspect) {
  const bitmap = await createImageBitmap(source, { colorSpaceConversion: "none" }).catch(() => {
    throw refusal(`${name} is not a picture that this browser can read. Save it as JPEG or PNG.`);
  });
  try {
    const { width, height } = bitmap;
    if (Math.max(width, height) > maxAspect * Math.min(width, height)) {
      throw refusal(
        `${name} has ${width} x ${height} pixels, and is over ${maxAspect} times as long as wide. Crop it.`,
      );
    }
    return scaled(bitmap, fitted(width, height, bounds));
  } finally {
    bitmap.close();
  }
}

/** @param {ArrayBuffer} file */
function isAnimated(file) {
  return ANIMATION.test(String.fromCharCode(...new Uint8Array(file.slice(0, HEAD_BYTES))));
}

/** Decodes the pictures of requests. It keeps those of the last one, which a chat's next turn brings again. */
export class PictureReader {
  #manifest;
  #lastId = 0;
  /** @type {Map<string, SeenPicture>} by their content and their bounds */
  #known = new Map();

  /** @param {Manifest} manifest */
  constructor(manifest) {
    this.#manifest = manifest;
  }

  /** @param {ChatRequest} request */
  async read({ messages, options }) {
    const most = this.#manifest.vision?.most_tokens ?? Infinity;
    if ((options.image_tokens ?? 0) > most) throw refusal(`image_tokens must be at most ${most} in a browser.`);
    /** @type {SeenPicture[]} */
    const pictures = [];
    const notices = [];
    for (const part of messages.flatMap(({ parts }) => parts)) {
      if (typeof part === "string") continue;
      const picture = await this.#find(part, pixelBounds(this.#manifest, options.image_tokens, part.detail));
      if (picture.isAnimated) notices.push(`${part.name}: Only the first frame of the animation is given.`);
      pictures.push(picture);
    }
    this.#known = new Map([...this.#known].filter(([, picture]) => pictures.includes(picture)));
    return { pictures, notices };
  }

  /**
   * A file is known without decoding it again. A canvas has only its pixels.
   * @param {Attachment} attachment
   * @param {[number, number]} bounds
   */
  async #find(attachment, bounds) {
    const { source, name } = attachment;
    const decode = () => readPicture(attachment, bounds, this.#manifest.chat.limits.max_aspect);
    if (!(source instanceof Blob)) {
      const pixels = await decode();
      const key = `${await sha256(pixels.data)} ${pixels.width}`;
      return this.#known.get(key) ?? this.#add(key, pixels, false);
    }
    const content = await source.arrayBuffer().catch(() => {
      throw refusal(`${name} has been moved or changed since it was chosen. Choose it again.`);
    });
    const key = `${await sha256(content)} ${bounds}`;
    return this.#known.get(key) ?? this.#add(key, await decode(), isAnimated(content));
  }

  /**
   * @param {string} key
   * @param {Pixels} pixels
   * @param {boolean} isAnimated
   * @returns {SeenPicture}
   */
  #add(key, pixels, isAnimated) {
    const picture = {
      id: --this.#lastId,
      pixels,
      numTokens: (pixels.width * pixels.height) / TOKEN_PIXELS,
      isAnimated,
    };
    this.#known.set(key, picture);
    return picture;
  }
}
