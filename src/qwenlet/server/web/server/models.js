// The models that the server can chat with, and which of them the user has chosen.
import { emit } from "../events.js";
import { settings } from "../store/settings.js";
import { call } from "./api.js";

export let models = [];

export function can(model, capability) {
  return model?.features?.includes(capability) ?? false;
}

export async function readModels() {
  const { data } = await call("v1/models");
  models = data.filter((model) => can(model, "completion"));
  emit("models");
}

/** The chosen model, or the server's first if it no longer has that one. */
export function currentModel() {
  return models.find((model) => model.id === settings.model) ?? models[0];
}

/** Whether the next reply will begin by reasoning. */
export function willThink() {
  const model = currentModel();
  if (!can(model, "thinking")) return false;
  return settings.think ? settings.think === "on" : Boolean(model.thinks);
}
