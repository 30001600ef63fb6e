// Conversations in the browser's storage. Each has its own entry, so that two tabs do not overwrite each other's.
//
// Version 1: {version, id, updated, model, settings, messages}. A message has a role and its content. A reply may also
// have reasoning, model, usage, timings, miss, warnings, and an ending: stop, length, stopped, or failed with an error.

import { notify } from "./dom.js";

const PREFIX = "leyden.conversation.";
const DEFAULTS = "leyden.defaults";

function read(key) {
  try {
    return JSON.parse(localStorage.getItem(key));
  } catch {
    return null;
  }
}

function write(key, value) {
  try {
    localStorage.setItem(key, JSON.stringify(value));
  } catch {
    notify("The browser's storage is full, so this conversation is not saved. Delete some old ones.");
  }
}

/** With the model and the settings that were last chosen. */
export function newConversation() {
  const id = crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
  return { version: 1, id, model: null, settings: {}, ...read(DEFAULTS), messages: [] };
}

export function load(id) {
  const stored = read(PREFIX + id);
  return Array.isArray(stored?.messages) && stored.messages.length > 0 ? stored : null;
}

/** Newest first. */
export function all() {
  const ids = Object.keys(localStorage).flatMap((key) => (key.startsWith(PREFIX) ? key.slice(PREFIX.length) : []));
  return ids.map(load).filter(Boolean).sort((a, b) => b.updated - a.updated);
}

export function save(conversation) {
  conversation.updated = Date.now();
  if (conversation.messages.length > 0) write(PREFIX + conversation.id, conversation);
}

export function saveAsDefaults({ model, settings }) {
  write(DEFAULTS, { model, settings });
}

export function remove(id) {
  localStorage.removeItem(PREFIX + id);
}

/** `listener` is given the id of a conversation that another tab has changed. */
export function onChange(listener) {
  addEventListener("storage", ({ key }) => key?.startsWith(PREFIX) && listener(key.slice(PREFIX.length)));
}
