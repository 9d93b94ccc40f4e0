// The list of chats, with search. On a narrow screen it is a drawer.
import { current, openNewChat } from "../current.js";
import { on } from "../events.js";
import { searchChats } from "../store/search.js";
import { ChatRow } from "./chat-row.js";
import { byId, element, inputById, setChildren, setHidden, setText } from "./dom.js";

const SEARCH_DELAY_MS = 150;
const DAY_MS = 24 * 60 * 60 * 1000;

/** @type {Map<string, ChatRow>} */
let rows = new Map(); // by the chat's id
let numDrawings = 0;
let searchTimer = 0;

/** @param {number} time */
function periodOf(time) {
  const midnight = new Date().setHours(0, 0, 0, 0);
  if (time >= midnight) return "Today";
  if (time >= midnight - DAY_MS) return "Yesterday";
  return time >= midnight - 7 * DAY_MS ? "Last 7 days" : "Earlier";
}

async function draw() {
  numDrawings += 1;
  const drawing = numDrawings;
  await null; // so that the many changes of an import are drawn once
  if (drawing !== numDrawings) return;
  const query = inputById("search").value;
  const matches = await searchChats(query);
  if (drawing !== numDrawings) return;
  const earlier = rows;
  rows = new Map();
  const items = [];
  let lastPeriod = null;
  for (const match of matches) {
    const period = periodOf(match.header.time);
    if (period !== lastPeriod) items.push(element("h2", {}, period));
    lastPeriod = period;
    const row = earlier.get(match.header.id) ?? new ChatRow(match.header.id);
    rows.set(row.id, row);
    row.update(match, match.header.id === current.id);
    items.push(row.element);
  }
  setChildren(byId("chats"), items);
  setHidden(byId("no-chats"), matches.length > 0);
  setText(byId("no-chats"), query.trim() ? "No chat has those words." : "Your chats will appear here.");
}

/** @param {boolean} open */
export function setDrawerOpen(open) {
  const isDrawer = byId("menu").checkVisibility();
  document.body.classList.toggle("drawer-open", open && isDrawer);
  byId("main").inert = open && isDrawer;
  byId("menu").ariaExpanded = String(open && isDrawer);
}

function closeDrawer() {
  setDrawerOpen(false);
  byId("menu").focus();
}

export function startSidebar() {
  byId("new").onclick = openNewChat;
  byId("search").oninput = () => {
    clearTimeout(searchTimer);
    searchTimer = setTimeout(draw, SEARCH_DELAY_MS);
  };
  byId("menu").onclick = () => {
    setDrawerOpen(true);
    byId("new").focus();
  };
  byId("shade").onclick = closeDrawer;
  byId("close-menu").onclick = closeDrawer;
  byId("sidebar").onkeydown = (event) => {
    if (event.key !== "Escape" || !document.body.classList.contains("drawer-open")) return;
    event.stopPropagation();
    closeDrawer();
  };
  matchMedia("(max-width: 48rem)").onchange = () => setDrawerOpen(false);
  on("opened", () => setDrawerOpen(false));
  on("problem", (problem) => problem && setDrawerOpen(false));
  on(["opened", "chat", "deleted"], draw);
}
