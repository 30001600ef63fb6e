// The dialog for the system prompt and for sampling.

import { forgetKey, storedKey } from "./api.js";
import { choose, settings } from "./chat.js";
import { byId } from "./dom.js";

function valueOf(field) {
  if (field.type === "checkbox") return field.checked;
  return field.type === "number" ? field.valueAsNumber : field.value;
}

export function startSettings() {
  const dialog = byId("settings");
  const form = dialog.querySelector("form");
  const fields = [...form.elements].filter((field) => field.name);

  byId("open-settings").onclick = () => {
    for (const field of fields) {
      if (field.type === "checkbox") field.checked = Boolean(settings()[field.name]);
      else field.value = settings()[field.name] ?? "";
    }
    byId("forget-key").hidden = !storedKey();
    dialog.showModal();
  };
  form.onsubmit = () => {
    const filled = fields.filter((field) => field.value !== "");
    choose({ settings: Object.fromEntries(filled.map((field) => [field.name, valueOf(field)])) });
  };
  byId("cancel-settings").onclick = () => dialog.close();
  byId("forget-key").onclick = () => {
    forgetKey();
    location.reload();
  };
}
