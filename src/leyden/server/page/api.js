// Calls to the server, with the key if it wants one. Addresses are relative, so that a proxy may add a prefix.

import { byId } from "./dom.js";

const KEY = "leyden.key";
const UNREACHABLE = "The server does not answer.";
const CUT_OFF = "The connection to the server was lost before the reply was complete.";
let asking = null; // for the key, on behalf of every call that needs it

export const storedKey = () => sessionStorage.getItem(KEY) ?? localStorage.getItem(KEY);

export function forgetKey() {
  sessionStorage.removeItem(KEY);
  localStorage.removeItem(KEY);
}

function askForKey() {
  const dialog = byId("key-dialog");
  const form = dialog.querySelector("form");
  asking ??= new Promise((resolve) => {
    byId("key-refused").hidden = !storedKey();
    dialog.onclose = () => dialog.showModal(); // nothing works without one
    form.onsubmit = () => {
      forgetKey();
      (form.elements.remember.checked ? localStorage : sessionStorage).setItem(KEY, form.elements.key.value.trim());
      dialog.onclose = () => {
        form.elements.key.value = "";
        asking = null;
        resolve();
      };
    };
    dialog.showModal();
  });
  return asking;
}

async function call(path, options = {}) {
  for (;;) {
    const key = storedKey();
    const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
    let response;
    try {
      response = await fetch(path, { ...options, headers });
    } catch (error) {
      throw error.name === "AbortError" ? error : new Error(UNREACHABLE);
    }
    if (response.ok) return response;
    if (response.status !== 401) {
      const body = await response.json().catch(() => null);
      throw new Error(body?.error?.message ?? `The server answered ${response.status}.`);
    }
    if (key === storedKey()) await askForKey();
  }
}

export async function get(path) {
  return (await call(path)).json();
}

/** The chunks of a streamed chat completion. It throws unless the server ends the stream properly. */
export async function* chatChunks(body, signal) {
  const streaming = { stream: true, stream_options: { include_usage: true }, return_progress: true };
  const request = { method: "POST", body: JSON.stringify({ ...body, ...streaming }), signal };
  const reader = (await call("v1/chat/completions", request)).body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinishedLine = "";
  for (;;) {
    const { value, done } = await reader.read().catch((error) => {
      throw error.name === "AbortError" ? error : new Error(CUT_OFF);
    });
    if (done) throw new Error(CUT_OFF);
    const lines = (unfinishedLine + value).split("\n");
    unfinishedLine = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
