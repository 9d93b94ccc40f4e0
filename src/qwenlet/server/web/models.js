// The models that can be chatted with, and which of them the user has chosen.
import { emit } from "./events.js";
import { provider } from "./provider.js";
import { settings } from "./store/settings.js";

/** @import { ChatModel } from "./types.js" */

/** @type {ChatModel[]} */
export let models = [];

/**
 * @param {ChatModel | undefined} model
 * @param {string} capability
 */
export function can(model, capability) {
  return model?.features?.includes(capability) ?? false;
}

export async function readModels() {
  models = await provider.listModels();
  emit("models");
}

/** The chosen model, or the provider's first if it no longer has that one. */
export function currentModel() {
  return models.find((model) => model.id === settings.model) ?? models[0];
}

/** Whether the next reply will begin by reasoning. */
export function willThink() {
  const model = currentModel();
  if (!can(model, "thinking")) return false;
  return settings.think ? settings.think === "on" : Boolean(model?.thinks);
}
