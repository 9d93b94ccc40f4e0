// The web chat. Conversations live in this browser's local storage, one key each, so tabs do not overwrite each other.
import { MAX_BYTES, asContent, forget, keep, preview } from "./attachments.js";
import { element, markdown } from "./markdown.js";

const CHAT_KEY = "qwenlet.v1.chat.";
const SETTINGS_KEY = "qwenlet.v1.settings";
const $ = (id) => document.getElementById(id);
const button = (label, onclick, more = {}) => element("button", { type: "button", onclick, ...more }, label);
const newChat = () => ({ id: `${Date.now()}-${Math.random().toString(36).slice(2)}`, messages: [] });

function stored(key) {
  try {
    return JSON.parse(localStorage.getItem(key));
  } catch {
    return null;
  }
}

function store(key, value) {
  try {
    localStorage.setItem(key, JSON.stringify(value));
  } catch {
    complain("The browser's storage is full, so this chat is not saved. Delete an old one.");
  }
}

function complain(text) {
  Object.assign($("problem"), { textContent: text, hidden: !text });
}

let settings = stored(SETTINGS_KEY) ?? {};
let chat = stored(CHAT_KEY + location.hash.slice(1)) ?? newChat();
let pending = [];  // files for the next message
let running = null;  // the AbortController of the reply being written

function save(changed) {
  if (changed.deleted) return;
  store(CHAT_KEY + changed.id, Object.assign(changed, { time: Date.now() }));
  if (changed === chat) history.replaceState(null, "", `#${chat.id}`);
  drawChats();
}

function open(next) {
  running?.abort();
  chat = next;
  history.replaceState(null, "", next.messages.length ? `#${next.id}` : "#");
  $("sidebar").classList.remove("open");
  complain("");
  drawChats();
  drawMessages();
}

function drawChats() {
  const chats = Object.keys(localStorage).filter((key) => key.startsWith(CHAT_KEY)).map(stored).filter((saved) => saved?.messages?.length);
  $("chats").replaceChildren(...chats.sort((a, b) => b.time - a.time).map((saved) => {
    const title = (saved.messages[0].content || saved.messages[0].files[0].name).slice(0, 60);
    const remove = () => {
      if (!confirm(`Delete "${title}"?`)) return;
      saved.messages.flatMap((message) => message.files ?? []).forEach(forget);
      localStorage.removeItem(CHAT_KEY + saved.id);
      if (saved.id !== chat.id) return drawChats();
      chat.deleted = true;
      open(newChat());
    };
    const current = saved.id === chat.id;
    return element("li", { ariaCurrent: current ? "true" : null },
      button(title, () => (current ? $("sidebar").classList.remove("open") : open(saved))), button("×", remove, { ariaLabel: `Delete ${title}` }));
  }));
}

function userView(message, index) {
  const article = element("article", { className: "user" });
  const edit = () => {
    const box = element("textarea", { value: message.content, ariaLabel: "Edit message" });
    const resend = () => box.value.trim() && ask([...chat.messages.slice(0, index), { ...message, content: box.value }]);
    article.replaceChildren(box, element("footer", {}, button("Cancel", drawMessages), button("Send again", resend)));
    box.focus();
  };
  article.append(element("div", { className: "attachments" }, ...(message.files ?? []).map(preview)));
  article.append(element("div", { className: "text", hidden: !message.content }, message.content), element("footer", {}, ...(running ? [] : [button("Edit", edit)])));
  return article;
}

// The view's `update` draws the message again as it grows, and leaves the reasoning folded as the reader wants it.
function replyView(message, index) {
  const thought = element("div");
  const folded = element("details", {}, element("summary", {}, "Reasoning"), thought);
  const text = element("div", { className: "text" });
  const actions = [button("Retry", () => ask(chat.messages.slice(0, index)))];
  if (navigator.clipboard) actions.push(button("Copy", () => navigator.clipboard.writeText(message.content)));
  const footer = element("footer", {}, ...(running ? [] : actions), element("span", {}, message.note ?? ""));
  let thinking = false;
  const update = () => {
    const now = Boolean(running && message.reasoning && !message.content && message === chat.messages.at(-1));
    if (now !== thinking) folded.open = thinking = now;
    folded.hidden = !message.reasoning;
    thought.textContent = message.reasoning;
    text.replaceChildren(...(message.content || message.reasoning || !running ? markdown(message.content) : ["…"]));
  };
  update();
  return Object.assign(element("article", { className: "assistant" }, folded, text, footer), { update });
}

function drawMessages() {
  $("messages").replaceChildren(...chat.messages.map((message, index) => (message.role === "user" ? userView : replyView)(message, index)));
  $("send").hidden = Boolean(running);
  $("stop").hidden = !running;
}

function keepingPlace(draw) {
  const box = $("scroller");
  const following = box.scrollHeight - box.scrollTop - box.clientHeight < 60;
  draw();
  if (following) box.scrollTop = box.scrollHeight;
}

async function call(path, options = {}) {
  const response = await fetch(path, { ...options, headers: settings.key ? { Authorization: `Bearer ${settings.key}` } : {} });
  if (response.status === 401) throw new Error("This server needs its API key. Enter it in Settings.");
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function* chunks(messages, signal) {
  const turns = await Promise.all(messages.map(async (message) => ({ role: message.role, content: await asContent(message) })));
  const body = JSON.stringify({
    messages: [...(settings.system ? [{ role: "system", content: settings.system }] : []), ...turns],
    stream: true,
    stream_options: { include_usage: true },
    enable_thinking: settings.think ? settings.think === "on" : null,
    temperature: settings.temperature ? Number(settings.temperature) : null,
    max_tokens: settings.maxTokens ? Number(settings.maxTokens) : null,
  });
  const reader = (await call("v1/chat/completions", { method: "POST", body, signal })).body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done;) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    yield* lines.filter((line) => line.startsWith("data: {")).map((line) => JSON.parse(line.slice(6)));
  }
}

async function ask(messages) {
  const asked = chat;
  const reply = { role: "assistant", content: "", reasoning: "", note: "" };
  const notes = [];
  asked.messages = [...messages, reply];
  running = new AbortController();
  complain("");
  save(asked);
  drawMessages();
  $("scroller").scrollTop = $("scroller").scrollHeight;
  const view = $("messages").lastChild;
  let frame = 0;
  try {
    for await (const chunk of chunks(messages, running.signal)) {
      if (chunk.error) throw new Error(chunk.error.message);
      const choice = chunk.choices[0];
      reply.content += choice?.delta.content ?? "";
      reply.reasoning += choice?.delta.reasoning_content ?? "";
      if (choice?.thinking_cut) notes.push(`reasoning closed (${choice.thinking_cut})`);
      if (choice?.finish_reason === "length") notes.push("stopped at the token limit");
      if (chunk.usage) notes.unshift(`${chunk.usage.completion_tokens} tokens`, `${chunk.timings.predicted_per_second.toFixed(1)} tokens/s`);
      frame ||= requestAnimationFrame(() => { frame = 0; keepingPlace(view.update); });
    }
  } catch (error) {
    if (error.name === "AbortError") notes.push("stopped");
    else complain(error instanceof TypeError ? "The server cannot be reached. Is qwenlet serve still running?" : error.message);
  }
  reply.note = notes.join(" · ");
  running = null;
  save(asked);
  keepingPlace(drawMessages);
}

function showPending(files) {
  pending = files;
  $("pending").replaceChildren(...files.map((file) => {
    const chip = preview(file);
    const remove = () => (forget(file), showPending(pending.filter((other) => other !== file)));
    chip.append(button("×", remove, { ariaLabel: `Remove ${file.name}` }));
    return chip;
  }));
}

async function attach(blobs) {
  for (const blob of blobs) {
    try {
      if (blob.size > MAX_BYTES) throw new Error(`It is over ${MAX_BYTES / 1e6} MB. Use qwenlet run for larger files.`);
      const file = await keep(blob);
      showPending([...pending, file]);
    } catch (error) {
      complain(`${blob.name} was not attached. ${error.message}`);
    }
  }
}

async function applySettings() {
  document.documentElement.dataset.theme = settings.theme ?? "";
  try {
    $("model").textContent = (await (await call("v1/models")).json()).data[0].id;
    complain("");
  } catch (error) {
    complain(error.message);
  }
}

$("composer").onsubmit = (event) => {
  event.preventDefault();
  const content = $("input").value;
  if (running || !(content.trim() || pending.length)) return;
  $("input").value = "";
  ask([...chat.messages, { role: "user", content, files: pending }]);
  showPending([]);
};
$("attach").onclick = () => $("picker").click();
$("picker").onchange = () => attach([...$("picker").files]).then(() => ($("picker").value = ""));
document.ondragover = (event) => event.preventDefault();
document.ondrop = document.onpaste = (event) => {
  const blobs = [...(event.dataTransfer ?? event.clipboardData).files];
  if (blobs.length) event.preventDefault();
  attach(blobs);
};
$("input").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("composer").requestSubmit();
};
$("stop").onclick = () => running?.abort();
$("new").onclick = () => open(newChat());
$("menu").onclick = () => $("sidebar").classList.toggle("open");

const form = $("settings").querySelector("form");
$("open-settings").onclick = () => {
  for (const field of form.querySelectorAll("[name]")) field.value = settings[field.name] ?? "";
  $("settings").showModal();
};
form.oninput = () => store(SETTINGS_KEY, (settings = Object.fromEntries(new FormData(form))));
$("settings").onclose = applySettings;
addEventListener("storage", drawChats);
addEventListener("pagehide", () => running && save(chat));

open(chat);
applySettings();
