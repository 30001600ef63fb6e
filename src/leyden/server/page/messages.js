// How one message looks.

import { copyButton, count, element, smallButton, tokensPerSecond } from "./dom.js";
import { markdown } from "./markdown.js";

const ENDINGS = { length: "Cut off at the limit", stopped: "Stopped" };
const STATES = { "waiting for memory": "Waiting for another model's replies to end…", loaded: null };

/** `onEdit` is given the new text. */
export function userMessage(message, onEdit) {
  const article = element("article", { className: "user", ariaLabel: "You" });
  const editButton = smallButton("Edit", edit, "when-idle");

  function show() {
    const text = element("div", { className: "text", dir: "auto" }, message.content);
    article.replaceChildren(text, element("footer", {}, editButton));
  }

  function cancel() {
    show();
    editButton.focus();
  }

  function edit() {
    const field = element("textarea", { value: message.content, rows: 4, required: true, ariaLabel: "Edit message" });
    const buttons = element(
      "div",
      { className: "buttons" },
      element("button", { type: "button", onclick: cancel }, "Cancel"),
      element("button", { className: "primary when-idle" }, "Send again"),
    );
    const warning = element("div", { className: "quiet" }, "This replaces all that follows.");
    const form = element("form", {}, field, warning, buttons);
    form.onsubmit = (event) => {
      event.preventDefault();
      onEdit(field.value);
    };
    submitOnEnter(field);
    field.addEventListener("keydown", (event) => event.key === "Escape" && cancel());
    article.replaceChildren(form);
    field.focus();
  }

  show();
  return article;
}

/** On a touch screen Enter is the only way to a new line, so there it stays one. */
export function submitOnEnter(field) {
  field.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && !event.shiftKey && !event.isComposing && !matchMedia("(pointer: coarse)").matches) {
      event.preventDefault();
      field.form.requestSubmit();
    }
  });
}

function account({ model, usage, timings, miss, ending }) {
  const parts = [ENDINGS[ending], model];
  if (usage && timings) {
    const speed = tokensPerSecond(usage.completion_tokens, timings.decode_ms);
    parts.push(
      `${count(usage.completion_tokens)} tokens${speed ? ` at ${speed} tokens/s` : ""}`,
      `first after ${((timings.queue_ms + timings.prompt_ms) / 1000).toFixed(2)} s`,
      `${count(timings.cached_tokens)} of ${count(usage.prompt_tokens)} prompt tokens cached${miss ? ` (${miss})` : ""}`,
    );
  }
  return parts.filter(Boolean).join(" · ");
}

function waiting(progress) {
  const state = progress?.model_state ?? "loaded";
  const read = progress?.processed;
  const reading = read ? `Reading the prompt: ${count(read)} of ${count(progress.total)} tokens` : "Reading the prompt…";
  const words = state === "loaded" ? reading : (STATES[state] ?? "Loading the model…");
  const bar = element("progress", { ariaLabel: "Progress", ...(read && { max: progress.total, value: read }) });
  return [element("div", { className: "quiet" }, words), bar];
}

/** Its `update` redraws it as the reply grows, and leaves the thinking as open or as closed as it is. */
export function replyView(reply, onRegenerate) {
  const thought = element("div", { className: "literal", dir: "auto" });
  const summary = element("summary");
  const thinking = element("details", { className: "thinking" }, summary, thought);
  const text = element("div", { className: "text", dir: "auto" });
  const below = element("div");
  const article = element("article", { className: "assistant", ariaLabel: "Reply" }, thinking, text, below);

  function update({ running = false, progress = null } = {}) {
    article.ariaBusy = running;
    thinking.hidden = !reply.reasoning;
    summary.textContent = running && !reply.content ? "Thinking…" : "Thinking";
    thought.textContent = reply.reasoning ?? "";
    keepingWhatIsEqual(text, markdown(reply.content));
    if (running) {
      below.replaceChildren(...(reply.content || reply.reasoning ? [] : waiting(progress)));
      return;
    }
    const footer = element(
      "footer",
      {},
      element("span", { className: "quiet account" }, account(reply)),
      reply.content ? copyButton(reply.content) : null,
      onRegenerate && smallButton("Regenerate", onRegenerate, "when-idle"),
    );
    const warnings = (reply.warnings ?? []).map((warning) => element("p", { className: "quiet" }, warning));
    const error = reply.error ? [element("p", { className: "error", role: "alert" }, reply.error)] : [];
    below.replaceChildren(...warnings, ...error, footer);
  }

  update();
  return { article, update };
}

/** So that a selection in the finished paragraphs survives while more arrive. */
function keepingWhatIsEqual(parent, children) {
  const old = [...parent.childNodes];
  let same = 0;
  while (same < old.length && children[same] instanceof Node && old[same].isEqualNode(children[same])) same++;
  old.slice(same).forEach((child) => child.remove());
  parent.append(...children.slice(same));
}
