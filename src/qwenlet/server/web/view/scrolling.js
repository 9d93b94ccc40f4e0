// Keeps the end of the chat in view as it grows, until the user scrolls away or selects something.
import { byId, focusInput, holdsSelection, setHidden } from "./dom.js";

const NEAR_PX = 24;

let isFollowing = true;
let lastTop = 0;

function isAtEnd() {
  const { scrollHeight, scrollTop, clientHeight } = byId("scroller");
  return scrollHeight - scrollTop - clientHeight < NEAR_PX;
}

/** @param {boolean} value */
function setFollowing(value) {
  isFollowing = value;
  byId("scroller").classList.toggle("following", value);
  setHidden(byId("to-end"), value);
}

export function scrollToEnd() {
  const scroller = byId("scroller");
  setFollowing(true);
  scroller.scrollTop = byId("messages").firstChild ? scroller.scrollHeight : 0;
  lastTop = scroller.scrollTop;
}

/** @param {Element} article */
export function scrollToMessage(article) {
  article.scrollIntoView({ block: "start" });
  setFollowing(isAtEnd());
}

function onScroll() {
  const top = byId("scroller").scrollTop;
  if (isAtEnd()) setFollowing(true);
  else if (top < lastTop) setFollowing(false);
  lastTop = top;
}

function onResize() {
  if (!isFollowing || !byId("messages").firstChild) return;
  if (holdsSelection(byId("messages")) && !isAtEnd()) setFollowing(false);
  else scrollToEnd();
}

export function startScrolling() {
  const observer = new ResizeObserver(onResize);
  observer.observe(byId("messages"));
  observer.observe(byId("scroller"));
  byId("scroller").addEventListener("scroll", onScroll, { passive: true });
  byId("to-end").onclick = () => {
    scrollToEnd();
    focusInput();
  };
}
