// Starts the page, switches between its two views, and keeps them up to date.

import { get } from "./api.js";
import { offerModels, startChat } from "./chat.js";
import { byId, notify } from "./dom.js";
import { startSettings } from "./settings.js";
import { drawStatus } from "./status.js";

const STATUS_EVERY_MS = 1000;
const RETRY_EVERY_MS = 3000;

const showsStatus = () => location.hash === "#status";
let timer = null;
let failed = false; // the notice is about the last refresh

async function refresh() {
  clearTimeout(timer);
  try {
    const models = showsStatus() ? await refreshStatus() : (await get("v1/models")).data;
    offerModels(models.map((model) => model.id));
    if (failed) notify(null);
    failed = false;
  } catch (error) {
    notify(error.message);
    failed = true;
  }
  clearTimeout(timer); // another refresh may have ended meanwhile
  if (!document.hidden && (failed || showsStatus())) timer = setTimeout(refresh, failed ? RETRY_EVERY_MS : STATUS_EVERY_MS);
}

async function refreshStatus() {
  const status = await get("status");
  drawStatus(status);
  return status.models;
}

function showView() {
  byId("chat-view").hidden = showsStatus();
  byId("status-view").hidden = !showsStatus();
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = (link.hash === "#status") === showsStatus() ? "page" : null;
  }
  refresh();
}

startChat();
startSettings();
addEventListener("hashchange", showView);
addEventListener("focus", refresh); // a model may have been pulled in a terminal
document.addEventListener("visibilitychange", () => document.hidden || refresh());
showView();
