// Gives a tool call's arguments, which the model writes as bare text, the types that the tool's schema has for them.
// It follows chat/signatures.py, and reads the keywords that say a type.

/** @import { Json, JsonObject } from "../types.js" */
/** @import { Tool } from "./types.js" */
import { isObject, parsed, parsedPython } from "./json.js";

/** @typedef {JsonObject[]} Shape one way to fit a schema: the value must fit all of these parts */

const TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"];
const MEANT_TYPES = new Map([
  ...TYPES.map((type) => /** @type {[string, string[]]} */ ([type, [type]])),
  ["int", ["integer"]],
  ["float", ["number"]],
  ["bool", ["boolean"]],
  ["list", ["array"]],
  ["dict", ["object"]],
  ["any", TYPES],
]);
const LITERALS = new Map(Object.entries({ true: true, false: false, null: null, none: null }));
const MOST_SHAPES = 128;
const MOST_STEPS = 5000; // through the references and alternatives of one value

/** @param {Json} value */
function typeOf(value) {
  if (value === null) return "null";
  if (Array.isArray(value)) return "array";
  return Number.isInteger(value) ? "integer" : typeof value;
}

/** @param {Json | undefined} value */
function listOf(value) {
  return Array.isArray(value) ? value : [];
}

/**
 * @param {Json | undefined} value
 * @param {string} key
 */
function memberOf(value, key) {
  if (Array.isArray(value)) return value[Number(key)];
  return isObject(value) && Object.hasOwn(value, key) ? value[key] : undefined;
}

/**
 * Multiplies out the references and alternatives of some schemas that all apply to one value.
 * @param {(Json | undefined)[]} schemas
 * @param {Json} root
 */
function shapesOf(schemas, root) {
  let steps = 0;
  /** @type {(lists: Shape[][]) => Shape[]} */
  const combined = (lists) =>
    lists.reduce((all, list) => all.flatMap((a) => list.map((b) => [...a, ...b])).slice(0, MOST_SHAPES), [[]]);
  /** @type {(node: Json | undefined, above: Json[]) => Shape[]} */
  const expanded = (node, above) => {
    if (node === false) return [];
    if (!isObject(node) || above.includes(node) || ++steps > MOST_STEPS) return [[]];
    const inner = (/** @type {Json | undefined} */ child) => expanded(child, [...above, node]);
    const choices = [node.anyOf, node.oneOf].filter(Array.isArray).map((list) => list.flatMap(inner));
    const shapes = combined([[[node]], inner(target(node.$ref, root)), ...listOf(node.allOf).map(inner), ...choices]);
    return node.nullable === true ? [...shapes, [{ type: "null" }]] : shapes;
  };
  return combined(schemas.map((schema) => expanded(schema, [])));
}

/**
 * What a reference within the schema points to.
 * @param {Json | undefined} reference
 * @param {Json} root
 */
function target(reference, root) {
  if (typeof reference !== "string" || !/^#(\/|$)/.test(reference)) return undefined;
  const keys = reference.split("/").slice(1);
  return keys.map((key) => key.replaceAll("~1", "/").replaceAll("~0", "~")).reduce(memberOf, root);
}

/**
 * The values that `enum` and `const` allow, or null if there is neither.
 * @param {Shape} shape
 */
function valuesOf(shape) {
  const part = shape.find((each) => each.const !== undefined || Array.isArray(each.enum));
  if (!part) return null;
  return part.const === undefined ? listOf(part.enum) : [part.const];
}

/**
 * The types that are meant. A schema with properties or items and no type means an object or a list.
 * @param {Shape} shape
 */
function typesOf(shape) {
  const lists = shape.flatMap(({ type }) => (type ? [[type].flat()] : []));
  const allowed = lists.map((names) => names.flatMap((name) => MEANT_TYPES.get(String(name)) ?? "string"));
  const declared = TYPES.filter((type) => allowed.every((types) => allows(types, type)));
  const values = valuesOf(shape);
  if (values) return values.map(typeOf).filter((type) => declared.includes(type));
  if (lists.length) return declared;
  if (shape.some((part) => part.properties)) return ["object"];
  return shape.some((part) => part.items || part.prefixItems) ? ["array"] : declared;
}

/**
 * @param {string[]} types
 * @param {string} type
 */
function allows(types, type) {
  return types.includes(type) || (type === "integer" && types.includes("number"));
}

/** What a parameter's schema says about how to read its text. */
export class Parameter {
  /**
   * @param {Shape[]} shapes
   * @param {boolean} required
   */
  constructor(shapes, required) {
    this.types = shapes.flatMap(typesOf);
    this.words = shapes.flatMap((shape) => valuesOf(shape) ?? []);
    this.required = required;
    this.mayBeText = this.types.includes("string");
    /** Whether the value is the text itself, whatever that is, so that it can be streamed. */
    this.isText = this.types.every((type) => type === "string");
  }

  /**
   * Models write an empty tag for an optional number or list that they do not mean to give.
   * @param {string} text
   */
  isLeftOut(text) {
    return !(text.trim() || this.required || this.isText || this.mayBeText);
  }

  /**
   * The value that the text spells if it has one of the types, and otherwise the text.
   * @param {string} text
   */
  read(text) {
    if (this.isText || this.words.includes(text)) return text;
    const word = text.trim();
    const value = LITERALS.has(word.toLowerCase())
      ? LITERALS.get(word.toLowerCase())
      : (parsed(word) ?? parsedPython(word));
    if (value === undefined || typeof value === "string") return text;
    if (value === null && this.mayBeText && word !== "null" && word !== "None") return text;
    return allows(this.types, typeOf(value)) ? value : text;
  }
}

/** How to read each parameter of one tool. */
export class Signature {
  #root;
  #shapes;

  /** @param {Json} parameters a JSON Schema */
  constructor(parameters) {
    this.#root = parameters;
    this.#shapes = shapesOf([parameters], parameters);
  }

  /** @param {string} key */
  lists(key) {
    return this.#shapes.some((shape) => lists(shape, key));
  }

  /** @param {string} key */
  parameter(key) {
    const shapes = this.#shapes.filter(this.lists(key) ? (shape) => lists(shape, key) : wantsOtherKeys);
    const ways = shapes.flatMap((shape) => {
      const schemas = shape.map((part) => memberOf(part.properties, key) ?? part.additionalProperties);
      return shapesOf(schemas, this.#root);
    });
    const required = this.#shapes.every((shape) => shape.some((part) => listOf(part.required).includes(key)));
    return new Parameter(ways, required);
  }
}

/**
 * @param {Shape} shape
 * @param {string} key
 */
function lists(shape, key) {
  return shape.some((part) => memberOf(part.properties, key) !== undefined || listOf(part.required).includes(key));
}

/**
 * An object that lists properties gets no others unless it asks.
 * @param {Shape} shape
 */
function wantsOtherKeys(shape) {
  const asks = shape.some((part) => part.additionalProperties);
  return asks || !shape.some((part) => Object.keys(part.properties ?? {}).length);
}

/**
 * How to read the calls of each tool, by its name.
 * @param {Tool[]} tools
 */
export function signaturesOf(tools) {
  return new Map(tools.map((tool) => [tool.function.name, new Signature(tool.function.parameters ?? {})]));
}
