// The streams in flight, and the buttons that depend on them.

import { $ } from "./dom.js";

const running = new Set();

export const isRunning = () => running.size > 0;

/** Hanging up is what frees the server's work. */
export const stopAll = () => running.forEach((controller) => controller.abort());

export async function whileRunning(controller, work) {
  running.add(controller);
  show();
  try {
    await work(controller.signal);
  } finally {
    running.delete(controller);
    show();
  }
}

function show() {
  if (document.activeElement === $(isRunning() ? "#send" : "#stop")) $("#prompt").focus();
  $("#stop").hidden = !isRunning();
  $("#send").hidden = isRunning();
  $("#status").textContent = isRunning() ? "Writing." : "Finished.";
}
