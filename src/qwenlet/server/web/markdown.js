// Markdown to DOM nodes. Nothing is ever parsed as HTML and no image is loaded, so a model's output stays text.

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

const INLINE = /\\([^\w\s])|(`+)(.+?)\2(?!`)|\*\*(\S.*?\*?)\*\*|\*([^\s*](?:[^*\n]*[^\s*])?)\*|\b_([^\s_][^_\n]*)_\b|~~(.+?)~~|!?\[([^[\]\n]+)\]\((https?:\/\/[^\s)]+)\)/g;
const FENCE = /^(\s*)(`{3,}(?!.*`)|~{3,})/;
const HEADING = /^(#{1,6})\s+(.*)/;
const RULE = /^\s*([-*_])(\s*\1){2,}\s*$/;
const ITEM = /^(\s*)([-*+]|\d{1,9}[.)])\s+/;
const QUOTE = /^\s*> ?/;
const DEEPEST = 12;

function inline(text) {
  const nodes = [];
  let at = 0;
  for (const match of text.matchAll(INLINE)) {
    const [whole, escaped, , code, strong, starred, underscored, struck, label, href] = match;
    nodes.push(text.slice(at, match.index));
    at = match.index + whole.length;
    if (escaped) nodes.push(escaped);
    else if (code) nodes.push(element("code", {}, code));
    else if (href) nodes.push(element("a", { href, target: "_blank", rel: "noreferrer", title: href }, label));
    else nodes.push(element(strong ? "strong" : struck ? "del" : "em", {}, ...inline(strong ?? starred ?? underscored ?? struck)));
  }
  return [...nodes, text.slice(at)];
}

const cells = (line) => line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/).map((cell) => cell.trim());
const startsTable = (lines) => lines[0].includes("|") && lines[1]?.includes("|") && cells(lines[1]).every((cell) => /^:?-+:?$/.test(cell));
const indentOf = (line) => line.search(/\S|$/);

function takeWhile(lines, test) {
  const taken = [];
  while (lines.length && test(lines[0])) taken.push(lines.shift());
  return taken;
}

function table(lines) {
  const [head, dashes, ...body] = takeWhile(lines, (line) => line.includes("|")).map(cells);
  const row = (tag, texts) => element("tr", {}, ...texts.map((text, column) => {
    const cell = element(tag, {}, ...inline(text));
    if (dashes[column]?.endsWith(":")) cell.style.textAlign = dashes[column].startsWith(":") ? "center" : "right";
    return cell;
  }));
  return element("table", {}, row("th", head), ...body.map((texts) => row("td", texts)));
}

function list(lines, depth) {
  const ordered = (line) => /^\s*\d/.test(line);
  const first = lines[0];
  const node = ordered(first) ? element("ol", { start: parseInt(first) }) : element("ul");
  while (ITEM.test(lines[0] ?? "") && ordered(lines[0]) === ordered(first)) {
    const [marker, indent] = lines[0].match(ITEM);
    const opening = lines.shift().slice(marker.length);
    const rest = takeWhile(lines, (line) => !line.trim() || indentOf(line) > indent.length);
    node.append(element("li", {}, ...blocks([opening, ...rest.map((line) => line.slice(Math.min(indentOf(line), marker.length)))], depth + 1)));
  }
  return node;
}

function block(lines, depth) {
  let match;
  if (depth > DEEPEST) return element("p", {}, lines.splice(0).join("\n"));
  if ((match = lines[0].match(FENCE))) {  // one that is not closed yet is still being written
    lines.shift();
    const code = takeWhile(lines, (line) => !(line.trim().startsWith(match[2]) && /^[`~]+$/.test(line.trim())));
    lines.shift();
    return element("pre", {}, element("code", {}, code.map((line) => line.slice(Math.min(indentOf(line), match[1].length))).join("\n")));
  }
  if (HEADING.test(lines[0])) {
    const [, level, title] = lines.shift().match(HEADING);
    return element(`h${Math.min(level.length + 1, 6)}`, {}, ...inline(title));
  }
  if (RULE.test(lines[0])) return lines.shift(), element("hr");
  if (QUOTE.test(lines[0])) return element("blockquote", {}, ...blocks(takeWhile(lines, (line) => QUOTE.test(line)).map((line) => line.replace(QUOTE, "")), depth + 1));
  if (ITEM.test(lines[0])) return list(lines, depth);
  if (startsTable(lines)) return table(lines);
  const plain = (line) => line.trim() && ![FENCE, HEADING, RULE, QUOTE, ITEM].some((start) => start.test(line)) && !startsTable(lines);
  return element("p", {}, ...inline([lines.shift(), ...takeWhile(lines, plain)].join("\n")));
}

function blocks(lines, depth) {
  const nodes = [];
  while (takeWhile(lines, (line) => !line.trim()), lines.length) nodes.push(block(lines, depth));
  return nodes;
}

export const markdown = (text) => blocks(text.split(/\r?\n/), 0);
