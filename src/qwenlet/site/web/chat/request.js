// Checks messages, tools and options in OpenAI's shape, and brings them to one plain form that can go to the worker.

/** @import { Attachment, Call, ChatRequest, CheckedMessage, Manifest, Options, Settings, Tool } from "./types.js" */
import { refusal } from "../errors.js";
import { isObject, isShallow, MAX_NESTING, parsed } from "./json.js";

/** @type {Map<unknown, CheckedMessage["role"]>} */
const ROLES = new Map([
  ["system", "system"],
  ["developer", "system"],
  ["user", "user"],
  ["assistant", "assistant"],
  ["tool", "tool"],
]);
const TOOL_NAME = /^[^<>\r\n]{1,256}$/;
const MAX_STOPS = 64;
const MAX_STOP_LENGTH = 1024;

/**
 * @param {unknown} messages
 * @param {object} given the options
 * @param {Manifest} manifest
 * @returns {Promise<ChatRequest>}
 */
export async function readRequest(messages, given, manifest) {
  const { tools, ...options } = readOptions(given, manifest.chat);
  const checkedTools = readTools(tools ?? []);
  const listed = typeof messages === "string" ? [{ role: "user", content: messages }] : messages;
  if (!Array.isArray(listed) || !listed.length) {
    throw refusal("messages must be a string or a list of at least one message.");
  }
  const conversation = withPreset(listed, manifest.chat.preset);
  const read = await Promise.all(conversation.map((each, at) => readMessage(`messages[${at}]`, each, manifest)));
  const ordered = withResultsInCallOrder(conversation, withSpeakers(conversation, read));
  const last = ordered.at(-1);
  const endsEmpty = last?.role === "assistant" && !last.content.trim() && !last.calls.length;
  if (ordered.length > 1 && endsEmpty) ordered.pop(); // some clients append an empty message for the reply
  return { messages: withOneSystemText(ordered), tools: checkedTools, options };
}

/**
 * Whether a reply with these options begins by reasoning.
 * @param {Settings} settings
 * @param {Options} options
 */
export function thinks(settings, options) {
  return settings.can_think && (options.think ?? settings.thinks_by_default);
}

/**
 * @param {object} given
 * @param {Settings} settings
 * @returns {Options}
 */
function readOptions(given, settings) {
  const known = [...Object.keys(settings.numbers), ...settings.switches, "stop", "tools", "tool_choice"];
  const entries = Object.entries(given).filter(([, value]) => value !== null && value !== undefined);
  for (const [name, value] of entries) {
    if (!known.includes(name)) throw refusal(`${name} is not an option in a browser. These are: ${known.join(", ")}.`);
    const needed = unmetRequirement(name, value, settings);
    if (needed) throw refusal(`${name} must be ${needed}, not ${String(value).slice(0, 40)}.`);
  }
  return { ...settings.preset.options, ...Object.fromEntries(entries) };
}

/**
 * What an option must be, if its value is not that.
 * @param {string} name
 * @param {any} value
 * @param {Settings} settings
 */
function unmetRequirement(name, value, settings) {
  const range = settings.numbers[name];
  if (range) {
    const { whole, low = -Infinity, high = Infinity } = range;
    if ((whole ? Number.isInteger(value) : Number.isFinite(value)) && value >= low && value <= high) return null;
    const ends = low === -Infinity ? "" : ` from ${low} ${high === Infinity ? "up" : `to ${high}`}`;
    return `${whole ? "a whole number" : "a number"}${ends}`;
  }
  if (name === "stop") {
    const stops = [value].flat();
    const fits = stops.every((stop) => typeof stop === "string" && stop.length <= MAX_STOP_LENGTH);
    return fits && stops.length <= MAX_STOPS ? null : `at most ${MAX_STOPS} strings of ${MAX_STOP_LENGTH} characters`;
  }
  if (name === "tools") return Array.isArray(value) ? null : "a list";
  if (name === "tool_choice") return ["auto", "none"].includes(value) ? null : "auto or none in a browser";
  return typeof value === "boolean" ? null : "true or false";
}

/**
 * A copy of some data that holds only what JSON can.
 * @param {string} where
 * @param {unknown} data
 */
function plainData(where, data) {
  if (!isShallow(data)) throw refusal(`${where} is nested more than ${MAX_NESTING} levels deep. Flatten it.`);
  try {
    return JSON.parse(JSON.stringify(data));
  } catch {
    throw refusal(`${where} must be plain JSON data.`);
  }
}

/**
 * Gives each tool the shape {type: "function", function: {...}}.
 * @param {unknown[]} tools
 * @returns {Tool[]}
 */
function readTools(tools) {
  return tools.map((given, index) => {
    const where = `tools[${index}]`;
    const tool = plainData(where, given);
    const described = tool?.function ?? tool;
    if (typeof described?.name !== "string") throw refusal(`${where} needs a function with a name.`);
    if (!TOOL_NAME.test(described.name)) {
      throw refusal(`The name of ${where} must be 1 to 256 characters, without <, > or line breaks.`);
    }
    if (!isObject(described.parameters ?? {}))
      throw refusal(`The parameters of ${where} must be a JSON Schema object.`);
    if (described.strict) throw refusal(`${where} is strict, and a browser holds no call to a schema. Remove strict.`);
    const { type: _, ...bare } = described;
    return tool.function ? tool : { type: "function", function: bare };
  });
}

/**
 * @param {string} where
 * @param {any} message
 * @param {Manifest} manifest
 * @returns {Promise<CheckedMessage>}
 */
async function readMessage(where, message, manifest) {
  const role = ROLES.get(message?.role);
  if (!role) throw refusal(`${where} must be an object whose role is one of ${[...ROLES.keys()].join(", ")}.`);
  const givenCalls = message.tool_calls ?? [];
  if (!Array.isArray(givenCalls)) throw refusal(`${where}.tool_calls must be a list.`);
  const calls = givenCalls.map((call) => readCall(where, call));
  const content = typeof message.content === "string" ? [message.content] : (message.content ?? []);
  if (!Array.isArray(content)) throw refusal(`${where}.content must be a string or a list of parts.`);
  const parts = await Promise.all(content.map((part) => readPart(where, part, manifest)));
  const texts = parts.filter((part) => typeof part === "string");
  if (role === "assistant" && texts.length < parts.length) {
    throw refusal(`${where} is the assistant's, and can hold only text. Move its pictures to a user message.`);
  }
  const reasoning = message.reasoning_content || message.reasoning;
  return {
    role,
    content: texts.join(""),
    reasoning: typeof reasoning === "string" ? reasoning : undefined,
    calls,
    parts,
  };
}

/**
 * @param {string} where
 * @param {any} call
 * @returns {Call}
 */
function readCall(where, call) {
  const { name, arguments: given } = call?.function ?? call ?? {};
  if (typeof name !== "string") throw refusal(`Each of ${where}.tool_calls needs a function with a name.`);
  let value = plainData(`A tool call in ${where}`, given || {});
  if (typeof value === "string") value = parsed(value) ?? value; // a call that was cut short must not break later turns
  return { name, arguments: isObject(value) ? value : { arguments: value } };
}

/**
 * @param {string} where
 * @param {any} part
 * @param {Manifest} manifest
 * @returns {Promise<string | Attachment>}
 */
async function readPart(where, part, manifest) {
  const text = part?.text ?? part?.refusal ?? part;
  if (typeof text === "string") return text;
  const image = part?.image ?? part?.image_url?.url ?? part?.image_url;
  if (!image) {
    const type = String(part?.type).slice(0, 40);
    throw refusal(`${where} has a part of the type ${type} with no text or image. A browser reads only those.`);
  }
  if (!manifest.vision) throw refusal(`${where} has a picture, and ${manifest.name} reads only text here. Remove it.`);
  const asked = part.detail ?? part.image_url?.detail;
  const detail = !asked || ["auto", "medium"].includes(asked) ? undefined : asked;
  const details = Object.keys(manifest.chat.limits.detail_tokens);
  if (detail && !details.includes(detail)) {
    throw refusal(`The detail of an image in ${where} must be auto or one of ${details.join(", ")}.`);
  }
  const name = image instanceof File ? image.name : `The picture in ${where}`;
  return { source: await sourceOf(image, name), name, detail };
}

/**
 * A picture as something that can be sent to the worker.
 * @param {any} image
 * @param {string} name
 */
async function sourceOf(image, name) {
  if (image instanceof Blob) return image;
  const url = typeof image === "string" || image instanceof URL ? String(image) : "";
  if (url && !/^(data|blob):/i.test(url)) {
    throw refusal(`${name} is at an address, and nothing is fetched. Give a Blob, a canvas or a data: URL.`);
  }
  try {
    if (!url) return await createImageBitmap(image);
    const [header, type] = /^data:([^,;]*)[^,]*;base64,/i.exec(url) ?? []; // a page's policy may forbid fetching it
    if (header)
      return new Blob([Uint8Array.from(atob(url.slice(header.length)), (byte) => byte.charCodeAt(0))], { type });
    return await (await fetch(url)).blob();
  } catch {
    throw refusal(`${name} cannot be read. Give a Blob, a canvas or a data: URL that holds a picture.`);
  }
}

/**
 * Where several users take part, begins their messages with their `name`, which no chat format has a place for.
 * @param {any[]} given
 * @param {CheckedMessage[]} read
 */
function withSpeakers(given, read) {
  const names = given.map(({ role, name }) => (role === "user" && typeof name === "string" ? name : ""));
  if (new Set(names.filter(Boolean)).size < 2) return read;
  return read.map((message, index) => {
    const label = names[index] ? `${names[index]}: ` : "";
    return { ...message, content: label + message.content, parts: [label, ...message.parts] };
  });
}

/**
 * The model sees no ids, and matches results to calls by their order.
 * @param {any[]} given
 * @param {CheckedMessage[]} read
 */
function withResultsInCallOrder(given, read) {
  let caller = -1; // the last message that is no result
  const placed = read.map((message, index) => {
    if (message.role !== "tool") {
      caller = index;
      return { message, caller, place: -1 };
    }
    /** @type {any[]} */
    const calls = given[caller]?.tool_calls ?? [];
    const place = calls.findIndex((call) => String(call.id ?? "") === String(given[index].tool_call_id ?? ""));
    return { message, caller, place: place < 0 ? calls.length : place };
  });
  return placed.sort((a, b) => a.caller - b.caller || a.place - b.place).map(({ message }) => message);
}

/**
 * Opens a conversation with the preset's system text, unless it has its own, and then with the preset's examples.
 * @param {any[]} messages
 * @param {Settings["preset"]} preset
 */
function withPreset(messages, { system, messages: examples }) {
  const count = countLeading(messages, (message) => ROLES.get(message?.role) === "system");
  const opening = count || !system ? messages.slice(0, count) : [{ role: "system", content: system }];
  return [...opening, ...examples, ...messages.slice(count)];
}

/**
 * Joins the system messages at the start, as far as they are only text.
 * @param {CheckedMessage[]} messages
 * @returns {CheckedMessage[]}
 */
function withOneSystemText(messages) {
  const count = countLeading(messages, ({ role, parts }) => role === "system" && !parts.some(isObject));
  if (count < 2) return messages;
  const texts = messages.slice(0, count).map(({ content }) => content.trim());
  const content = texts.filter(Boolean).join("\n\n");
  return [{ role: "system", content, calls: [], parts: [content] }, ...messages.slice(count)];
}

/**
 * @template T
 * @param {T[]} items
 * @param {(item: T) => boolean} counts
 */
function countLeading(items, counts) {
  const first = items.findIndex((item) => !counts(item));
  return first < 0 ? items.length : first;
}
