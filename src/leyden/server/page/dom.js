// Small helpers for building the page. Text always becomes a text node.

export const byId = (id) => document.getElementById(id);

/** Children that are null or false are left out. */
export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.flat().filter((child) => child !== null && child !== undefined && child !== false));
  return made;
}

export function smallButton(label, onclick, className = "") {
  return element("button", { type: "button", className: `small ${className}`, onclick }, label);
}

export function copyButton(text) {
  // Browsers give the clipboard only to HTTPS and to localhost.
  if (!navigator.clipboard) return null;
  const button = smallButton("Copy", async () => {
    await navigator.clipboard.writeText(text);
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  });
  return button;
}

export function notify(message) {
  byId("notice").textContent = message ?? "";
  byId("notice").hidden = !message;
}

export const count = (number) => number.toLocaleString("en");

/** The first token is not timed: it comes with the prompt. */
export function tokensPerSecond(tokens, decodeMs) {
  return tokens > 1 && decodeMs > 0 ? (((tokens - 1) * 1000) / decodeMs).toFixed(1) : null;
}
