// The tables of GET /status.

import { byId, count, element, tokensPerSecond } from "./dom.js";

function size(bytes) {
  if (bytes === null) return "";
  return bytes >= 2 ** 30 ? `${(bytes / 2 ** 30).toFixed(1)} GiB` : `${count(Math.round(bytes / 2 ** 20))} MiB`;
}

function promptProgress({ prompt_tokens: max, prompt_tokens_read: value }) {
  const bar = element("progress", { max, value, ariaLabel: "Prompt read" });
  return element("span", {}, bar, `${count(value)} of ${count(max)}`);
}

function cacheWords(request) {
  if (request.cache_miss) return request.cache_miss.message;
  return request.cached_tokens ? "hit" : "";
}

// Each column has a heading, what it shows of a row, and whether that is a number.
const MODELS = [
  ["Model", (model) => model.id],
  ["State", (model) => model.state],
  ["Context", (model) => count(model.max_model_len), true],
  ["Memory in use", (model) => size(model.resident_bytes), true],
  ["Of it, cache", (model) => size(model.cache_bytes), true],
  ["At most", (model) => size(model.allotted_bytes), true],
  ["Runs on", (model) => model.place ?? ""],
];
const STARTED = ["Started", (request) => new Date(request.started * 1000).toLocaleTimeString()];
const MODEL = ["Model", (request) => request.model];
const REPLY = ["Reply tokens", (request) => count(request.reply_tokens), true];
const SPEED = ["Tokens/s", (request) => tokensPerSecond(request.reply_tokens, request.decode_ms) ?? "", true];
const SECONDS = ["Seconds", (request) => request.seconds.toFixed(1), true];
const RUNNING = [STARTED, MODEL, ["Prompt read", promptProgress], REPLY, SPEED, SECONDS];
const RECENT = [
  STARTED,
  MODEL,
  ["Prompt tokens", (request) => count(request.prompt_tokens), true],
  ["Cached", (request) => (request.cached_tokens === null ? "" : count(request.cached_tokens)), true],
  REPLY,
  SPEED,
  SECONDS,
  ["End", (request) => request.outcome],
  ["Cache", cacheWords],
];

function table(columns, rows) {
  if (rows.length === 0) return element("p", { className: "quiet" }, "None.");
  const align = (numeric) => ({ className: numeric ? "right" : "" });
  const headings = columns.map(([heading, , numeric]) => element("th", align(numeric), heading));
  const cells = (row) =>
    columns.map(([heading, show, numeric]) => {
      const cell = element("td", align(numeric), show(row) || null);
      cell.dataset.label = heading;
      return cell;
    });
  const body = element("tbody", {}, rows.map((row) => element("tr", {}, cells(row))));
  return element("table", {}, element("thead", {}, element("tr", {}, headings)), body);
}

/** What has not changed stays, so that it can be selected. */
function show(id, drawn) {
  if (!drawn.isEqualNode(byId(id).firstChild)) byId(id).replaceChildren(drawn);
}

export function drawStatus(status) {
  const holding = status.models.filter((model) => !["not loaded", "waiting for memory"].includes(model.state));
  const taken = holding.reduce((sum, model) => sum + model.allotted_bytes, 0);
  byId("memory").textContent = status.memory_bytes
    ? `${size(taken)} of ${size(status.memory_bytes)} are set aside for the loaded models.`
    : "";
  show("models", table(MODELS, status.models));
  show("running", table(RUNNING, status.running));
  show("recent", table(RECENT, status.recent));
}
