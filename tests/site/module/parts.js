// Runs the worker's modules on a page, one by one, so that the tests can compare each with its Python twin.

import { Generation, samplingFor } from "./chat/generation.js";
import { ReplyParser } from "./chat/parser.js";
import { fitted, pixelBounds, readPicture } from "./chat/pictures.js";
import { PromptBuilder } from "./chat/prompt.js";
import { readRequest } from "./chat/request.js";
import { signaturesOf } from "./chat/signatures.js";
import { Tokenizer } from "./chat/tokenizer.js";

async function open(name) {
  const manifest = await (await fetch(`${name}.json`)).json();
  const tokenizer = new Tokenizer(manifest.chat.tokenizer, await (await fetch(`${name}.bin`)).arrayBuffer());
  return { manifest, tokenizer, prompter: new PromptBuilder(tokenizer, manifest.chat, manifest.context) };
}

export async function encode(name, texts) {
  const { tokenizer } = await open(name);
  return texts.map((text) => [tokenizer.encode(tokenizer.quote(text)), tokenizer.encode(tokenizer.quote(text, true))]);
}

export async function prepare(name, chats) {
  const { manifest, prompter } = await open(name);
  const prepared = [];
  for (const [messages, options] of chats) {
    const request = await readRequest(messages, options, manifest);
    const { ids, marks, raw, thinking, opens_thought } = prompter.build(request, []);
    prepared.push({ ids, marks, raw, thinking, opens_thought, sampling: samplingFor(manifest.chat, request.options, false) });
  }
  return prepared;
}

/** Also says whether the events add up to the reply. */
export function parse(outputs) {
  return outputs.map(([pieces, tools, thinking, finish]) => {
    const events = [];
    const parser = new ReplyParser(signaturesOf(tools), thinking ? "thought" : "either", (event) => events.push(event));
    for (const piece of pieces) parser.feed(piece);
    parser.finish(finish);
    const { reasoning, content, tool_calls: calls, finish_reason } = parser.reply;
    const joined = (kind, call) => events.filter((each) => each.kind === kind && each.call === call).map(({ text }) => text).join("");
    const addsUp = joined("reasoning") === reasoning && joined("content") === content &&
      calls.every((call) => JSON.stringify(JSON.parse(joined("arguments", call))) === JSON.stringify(call.arguments));
    return { reasoning, content, calls: calls.map((call) => [call.name, call.arguments]), finish_reason, addsUp };
  });
}

/** Plays the model, which wants to write some tokens and then to end. */
export async function generate(name, scripts) {
  const { manifest, tokenizer, prompter } = await open(name);
  const replies = [];
  for (const [question, options, wanted] of scripts) {
    const request = await readRequest(question, options, manifest);
    const generation = new Generation(tokenizer, manifest, request, prompter.build(request, []), () => {});
    let reason = null;
    while (!reason) {
      const forced = generation.steer();
      reason = generation.take(typeof forced === "number" ? forced : (wanted.shift() ?? tokenizer.endIds[0]));
    }
    replies.push(generation.finish(reason));
  }
  return replies;
}

export async function sizes(name, pictures) {
  const { manifest } = await open(name);
  return pictures.map(([width, height, tokens, detail]) =>
    Object.values(fitted(width, height, pixelBounds(manifest, tokens ?? undefined, detail ?? undefined))));
}

export async function pixels(file, bounds) {
  const { data, width, height } = await readPicture({ source: await (await fetch(file)).blob(), name: file }, bounds, 200);
  return [height, width, btoa(Array.from(data, (byte) => String.fromCharCode(byte)).join(""))];
}
