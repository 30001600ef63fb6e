// The conversation on the screen: sending, stopping, editing, and the list of the others.

import { chatChunks } from "./api.js";
import * as conversations from "./conversations.js";
import { byId, element, notify, smallButton } from "./dom.js";
import { replyView, submitOnEnter, userMessage } from "./messages.js";

const OPEN = "leyden.open"; // this tab's conversation
const NEAR_THE_END_PIXELS = 80;
const SAVE_EVERY_MS = 2000;

let current = conversations.load(sessionStorage.getItem(OPEN)) ?? conversations.newConversation();
let models = [];
const replying = new Map(); // by a conversation's id: {conversation, controller, progress}
let lastReply = null; // the view of the last message, if that is a reply

export const settings = () => current.settings;

export function choose(changes) {
  Object.assign(current, changes);
  conversations.save(current);
  conversations.saveAsDefaults(current);
}

export function offerModels(names) {
  if (names.join("\n") === models.join("\n")) return;
  models = names;
  byId("model").replaceChildren(...names.map((name) => element("option", { value: name }, name)));
  showModel();
}

function showModel() {
  byId("model").value = models.includes(current.model) ? current.model : (models[0] ?? "");
}

function open(conversation) {
  current = replying.get(conversation.id)?.conversation ?? conversation;
  sessionStorage.setItem(OPEN, current.id);
  showModel();
  draw();
}

function showList(shown) {
  byId("list").classList.toggle("open", shown);
  byId("toggle-list").ariaExpanded = shown;
}

function switchTo(conversation) {
  open(conversation);
  showList(false);
  byId("draft").focus();
}

function discard(id, title) {
  if (!confirm(`Delete “${title}”?`)) return;
  const running = replying.get(id);
  if (running) {
    running.conversation.messages = []; // or its last words would save it again
    running.controller.abort();
  }
  conversations.remove(id);
  open(id === current.id ? conversations.newConversation() : current);
  byId("new-chat").focus();
}

function drawList() {
  const items = conversations.all().map((conversation) => {
    const title = conversation.messages[0].content.trim().slice(0, 60);
    const ariaCurrent = conversation.id === current.id ? "true" : null;
    const onclick = () => switchTo(conversations.load(conversation.id) ?? conversation);
    const remove = smallButton("✕", () => discard(conversation.id, title));
    remove.ariaLabel = `Delete ${title}`;
    return element("li", {}, element("button", { className: "title", ariaCurrent, onclick }, title), remove);
  });
  byId("conversations").replaceChildren(...items);
}

function draw() {
  lastReply = null;
  const articles = current.messages.map((message, index) => {
    if (message.role === "user") return userMessage(message, (text) => ask(index, text));
    const isLast = index === current.messages.length - 1;
    const view = replyView(message, isLast && (() => ask(index - 1, current.messages[index - 1].content)));
    if (isLast) lastReply = view;
    return view.article;
  });
  const empty = element("p", { className: "empty" }, "Ask anything. Conversations are kept only in this browser.");
  byId("messages").replaceChildren(...(articles.length > 0 ? articles : [empty]));
  drawReply();
  byId("messages").scrollTop = byId("messages").scrollHeight;
  drawList();
}

function drawReply() {
  const running = replying.get(current.id);
  const box = byId("messages");
  const following = box.scrollHeight - box.scrollTop - box.clientHeight < NEAR_THE_END_PIXELS;
  const stopHadFocus = document.activeElement === byId("stop");
  box.classList.toggle("busy", Boolean(running));
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
  if (stopHadFocus && !running) byId("draft").focus();
  lastReply?.update({ running: Boolean(running), progress: running?.progress });
  if (following) box.scrollTop = box.scrollHeight;
}

let frameIsDue = false;

function drawReplySoon() {
  if (frameIsDue) return;
  frameIsDue = true;
  requestAnimationFrame(() => {
    frameIsDue = false;
    if (replying.has(current.id)) drawReply();
  });
}

function requestFor({ model, settings, messages }) {
  const { system, no_thinking, ...sampling } = settings;
  const turns = messages
    .filter((message) => message.content)
    .map(({ role, content, reasoning }) => ({ role, content, reasoning_content: reasoning || undefined }));
  return {
    model,
    messages: system ? [{ role: "system", content: system }, ...turns] : turns,
    reasoning_effort: no_thinking ? "none" : undefined,
    ...sampling,
  };
}

function addChunk(reply, chunk) {
  const [choice] = chunk.choices;
  reply.content += choice?.delta.content ?? "";
  reply.reasoning += choice?.delta.reasoning_content ?? "";
  reply.ending = choice?.finish_reason ?? reply.ending;
  if (chunk.usage) {
    const { usage, timings, warnings } = chunk;
    Object.assign(reply, { usage, timings, warnings, miss: chunk.cache_miss?.message });
  }
}

/** Puts `text` in place of the messages from `index` on, and has it answered. Returns whether it could. */
function ask(index, text) {
  if (replying.has(current.id) || !text.trim()) return false;
  if (models.length === 0) {
    notify("There is no model to ask. On the server's machine, `leyden pull smollm2-360m` downloads a small one.");
    return false;
  }
  notify(null);
  current.model = byId("model").value;
  current.messages.splice(index, Infinity, { role: "user", content: text });
  answer(current);
  byId("draft").focus();
  return true;
}

async function answer(conversation) {
  const request = requestFor(conversation);
  // It counts as stopped until the server says otherwise, which is right if the tab is closed meanwhile.
  const reply = { role: "assistant", content: "", reasoning: "", model: conversation.model, ending: "stopped" };
  const running = { conversation, controller: new AbortController(), progress: null };
  conversation.messages.push(reply);
  replying.set(conversation.id, running);
  conversations.save(conversation);
  open(conversation);
  try {
    for await (const chunk of chatChunks(request, running.controller.signal)) {
      running.progress = chunk.prompt_progress ?? running.progress;
      addChunk(reply, chunk);
      if (Date.now() - conversation.updated > SAVE_EVERY_MS) conversations.save(conversation);
      drawReplySoon();
    }
  } catch (error) {
    if (error.name !== "AbortError") Object.assign(reply, { ending: "failed", error: error.message });
  }
  replying.delete(conversation.id);
  conversations.save(conversation);
  if (conversation === current) {
    drawReply();
    byId("announcer").textContent = reply.content;
  }
}

const stop = () => replying.get(current.id)?.controller.abort();

function fitDraft() {
  const draft = byId("draft");
  draft.style.height = "auto";
  draft.style.height = `${draft.scrollHeight + draft.offsetHeight - draft.clientHeight}px`;
}

export function startChat() {
  const draft = byId("draft");
  submitOnEnter(draft);
  draft.oninput = fitDraft;
  byId("composer").onsubmit = (event) => {
    event.preventDefault();
    if (ask(current.messages.length, draft.value)) draft.value = "";
    fitDraft();
  };
  byId("stop").onclick = stop;
  byId("new-chat").onclick = () => switchTo(conversations.newConversation());
  byId("model").onchange = () => choose({ model: byId("model").value });
  byId("toggle-list").onclick = () => {
    location.hash = "#chat";
    showList(!byId("list").classList.contains("open"));
  };
  addEventListener("keydown", (event) => {
    if (event.key !== "Escape" || document.querySelector("dialog[open]")) return;
    showList(false);
    stop();
  });
  addEventListener("pagehide", () => replying.forEach(({ conversation }) => conversations.save(conversation)));
  conversations.onChange((id) => {
    if (id === current.id && !replying.has(id)) open(conversations.load(id) ?? conversations.newConversation());
    else drawList();
  });
  draw();
}
