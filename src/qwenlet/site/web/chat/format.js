// Writes a conversation as text: in Qwen3.5's built-in format, or with the model's own template.
// It follows chat/qwen_format.py and chat/template.py, and the tests compare the two.

/** @import { Call, Settings, TemplateSettings, Tool, Turn } from "./types.js" */
import { refusal } from "../errors.js";
import { Template } from "../libraries/jinja.js";
import { dumps, str } from "./json.js";
import { QUOTE } from "./tokenizer.js";

export const REPLY_HEADER = "<|im_start|>assistant\n";

// SmolLM3's template obeys these anywhere in the system text and cuts them out, which could join a control token's name.
const SWITCH = "(?:no_think|think|system_override)";
const ONLY_LIKE_A_SWITCH = new RegExp(`(?<=[\\p{L}\\p{N}_])/(?=${SWITCH})|/(?=${SWITCH}[^\\s.,;:!])`, "gu");

/** @type {Record<string, (text: string, characters: string) => string>} what `followPython` makes a template call */
const PYTHON_FUNCTIONS = {
  python_str: (json) => str(JSON.parse(json)),
  python_lstrip: (text, characters) => stripped(text, characters, "start"),
  python_rstrip: (text, characters) => stripped(text, characters, "end"),
  python_strip: (text, characters) => stripped(stripped(text, characters, "start"), characters, "end"),
};

/**
 * The index of the last user message that is not a tool's result, or -1.
 * @param {Turn[]} turns
 */
export function lastQuery(turns) {
  return turns.findLastIndex(({ role, content }) => {
    const text = content.trim();
    return role === "user" && !(text.startsWith("<tool_response>") && text.endsWith("</tool_response>"));
  });
}

/**
 * Returns the function that writes the prompt for a model's next reply.
 * @param {Settings} settings
 * @returns {(turns: Turn[], tools: Tool[], think: boolean) => string}
 */
export function formatOf(settings) {
  const rules = settings.template;
  if (settings.is_base) return (turns) => turns.map(({ content }) => content).join("\n\n");
  if (!rules) return (turns, tools, think) => inQwenFormat(turns, tools, think, settings);
  const template = new TemplateFormat(rules, settings);
  return (turns, tools, think) => template.render(turns, tools, think);
}

/**
 * Only the replies since the last query keep their reasoning.
 * @param {Turn[]} messages
 * @param {Tool[]} tools
 * @param {boolean} think
 * @param {Settings} settings
 */
function inQwenFormat(messages, tools, think, settings) {
  const turns = withToolsAsText(messages.map(reasoningApart), tools, settings);
  const query = lastQuery(turns);
  const written = turns.map(({ role, content, reasoning = "" }, index) => {
    const thought = role === "assistant" && index > query ? `<think>\n${reasoning.trim()}\n</think>\n\n` : "";
    return `<|im_start|>${role}\n${thought}${content}<|im_end|>\n`;
  });
  return `${written.join("")}${REPLY_HEADER}<think>\n${think ? "" : "\n</think>\n\n"}`;
}

/**
 * Moves a think block that a reply has in its content to its reasoning.
 * @param {Turn} turn
 * @returns {Turn}
 */
function reasoningApart(turn) {
  const pieces = turn.content.split("</think>");
  if (turn.role !== "assistant" || turn.reasoning !== undefined || pieces.length < 2) return turn;
  return { ...turn, content: pieces.at(-1) ?? "", reasoning: pieces[0]?.split("<think>").at(-1) };
}

/**
 * The same conversation with tools, calls and results written into plain turns.
 * @param {Turn[]} messages
 * @param {Tool[]} tools
 * @param {Settings} settings
 */
function withToolsAsText(messages, tools, settings) {
  /** @type {Turn[]} */
  const turns = [];
  for (const [index, message] of messages.entries()) {
    const text = message.content.trim();
    if (message.role === "tool") {
      const earlier = messages[index - 1]?.role === "tool" ? `${turns.pop()?.content}\n` : "";
      turns.push({ role: "user", content: `${earlier}<tool_response>\n${text}\n</tool_response>`, calls: [] });
    } else {
      const calls = message.role === "assistant" ? message.calls.map((call) => callText(call, settings)) : [];
      turns.push({ ...message, content: [text, calls.join("\n")].filter(Boolean).join("\n\n"), calls: [] });
    }
  }
  if (!tools.length) return turns;
  const [start, end] = settings.tools_text;
  const ownText = turns[0]?.role === "system" ? turns.shift()?.content : "";
  const content = [start + tools.map(dumps).join("\n") + end, ownText].filter(Boolean).join("\n\n");
  turns.unshift({ role: "system", content, calls: [] });
  return turns;
}

/**
 * @param {Call} call
 * @param {Settings} settings
 */
function callText(call, settings) {
  if (settings.call_form === "json") return `<tool_call>\n${dumps({ ...call })}\n</tool_call>`;
  const parameters = Object.entries(call.arguments).map(([key, value]) => {
    const text = value !== null && typeof value === "object" ? dumps(value) : str(value);
    return `<parameter=${key}>\n${text}\n</parameter>\n`;
  });
  return `<tool_call>\n<function=${call.name}>\n${parameters.join("")}</function>\n</tool_call>`;
}

/** A model's own template. What it would leave out is written into plain turns. */
class TemplateFormat {
  /**
   * @param {TemplateSettings} rules
   * @param {Settings} settings
   */
  constructor(rules, settings) {
    this.rules = rules;
    this.settings = settings;
    this.template = new Template(rules.source);
    followPython(this.template.parsed);
  }

  /**
   * @param {Turn[]} messages
   * @param {Tool[]} tools
   * @param {boolean} think
   */
  render(messages, tools, think) {
    const { rules } = this;
    let turns = rules.has_switches ? withOnlyMeantSwitches(messages, tools) : messages;
    const usesTools = tools.length || turns.some(({ role, calls }) => calls.length || role === "tool");
    if (usesTools && !rules.writes_calls)
      turns = withToolsAsText(turns, rules.tools_variable ? [] : tools, this.settings);
    if (!rules.shows_later_system_text && turns.slice(1).some(({ role }) => role === "system"))
      turns = inUsualOrder(turns);
    let failure;
    for (const attempt of [turns, inUsualOrder(turns)]) {
      try {
        return this.#render(attempt, tools, think);
      } catch (error) {
        failure = error;
      }
    }
    throw refusal(`The model's chat template refuses these messages. ${String(failure).slice(0, 300)}`);
  }

  /**
   * @param {Turn[]} turns
   * @param {Tool[]} tools
   * @param {boolean} think
   */
  #render(turns, tools, think) {
    const variable = this.rules.tools_variable;
    return this.template.render({
      ...PYTHON_FUNCTIONS,
      tools: null,
      ...(variable && tools.length > 0 && { [variable]: tools }),
      messages: turns.map(({ role, content, reasoning, calls }) => ({
        role,
        content,
        ...(reasoning && { reasoning_content: reasoning }),
        ...(calls.length > 0 && { tool_calls: calls.map((call) => ({ type: "function", function: call })) }),
      })),
      add_generation_prompt: true,
      enable_thinking: think,
      bos_token: this.settings.tokenizer.bos,
      eos_token: this.settings.tokenizer.eos,
    });
  }
}

/**
 * Mends the two places where the library departs from Python, in a parsed template. Its filter `string` refuses objects
 * and null, and its `strip`, `lstrip` and `rstrip` take off all white space, whatever characters they are given.
 * @param {any} node
 */
function followPython(node) {
  if (typeof node !== "object" || node === null) return;
  for (const child of Object.values(node)) followPython(child);
  /** @type {(name: string, ...args: object[]) => void} */
  const becomeCall = (name, ...args) => {
    Object.assign(node, { type: "CallExpression", callee: { type: "Identifier", value: name }, args });
  };
  const method = node.callee?.property?.value;
  if (node.type === "FilterExpression" && node.filter.value === "string") {
    becomeCall("python_str", { ...node, filter: { ...node.filter, value: "tojson" } });
  } else if (`python_${method}` in PYTHON_FUNCTIONS && node.args.length) {
    becomeCall(`python_${method}`, node.callee.object, ...node.args);
  }
}

/**
 * @param {string} text
 * @param {string} characters
 * @param {"start" | "end"} side
 */
function stripped(text, characters, side) {
  const all = [...text];
  const stays = (/** @type {string} */ character) => !characters.includes(character);
  if (!all.some(stays)) return "";
  return (side === "start" ? all.slice(all.findIndex(stays)) : all.slice(0, all.findLastIndex(stays) + 1)).join("");
}

/**
 * Quotes what merely looks like a switch in the system text, such as a part of an address or of `</think>`.
 * @param {Turn[]} turns
 * @param {Tool[]} tools
 */
function withOnlyMeantSwitches(turns, tools) {
  const [first] = turns;
  if (first?.role !== "system") return turns;
  const content = first.content.replace(ONLY_LIKE_A_SWITCH, `/${QUOTE}`);
  if (tools.length && content.includes("/system_override")) {
    throw refusal("With /system_override the model's chat template leaves out the tools. Remove it.");
  }
  return turns.with(0, { ...first, content });
}

/**
 * What Qwen's templates insist on: a system message only at the start, and at least one query.
 * @param {Turn[]} turns
 */
function inUsualOrder(turns) {
  /** @type {Turn[]} */
  const ordered = turns.map((turn, index) => (index && turn.role === "system" ? { ...turn, role: "user" } : turn));
  if (lastQuery(ordered) >= 0) return ordered;
  return ordered.toSpliced(ordered[0]?.role === "system" ? 1 : 0, 0, { role: "user", content: "", calls: [] });
}
