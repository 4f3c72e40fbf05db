// One prompt at several alphas of one vector, as one batch.

import { BATCH, batch } from "./api.js";
import { showCode } from "./code.js";
import { $, clone, rounded, signed } from "./dom.js";
import { Reply } from "./reply.js";
import { whileRunning } from "./running.js";

/** `slider` is swept over its range, and the rest of `steering` is held. */
export function climb(prompt, slider, steering, { opening, sampling }) {
  const { id, low, high } = slider;
  const steps = [low, (low * 2) / 3, low / 3, 0, high / 3, (high * 2) / 3, high];
  const alphas = [...new Set(steps.map(rounded))];
  const held = steering.filter((entry) => entry.vector_id !== id);
  const sweep = alphas.map((alpha) => [...(alpha ? [{ vector_id: id, alpha }] : []), ...held]);
  const messages = [...opening, { role: "user", content: prompt }];
  const request = { ...sampling, requests: [{ messages }], sweep };

  const rungs = alphas.map((alpha, condition) => {
    const rung = new Reply(signed(alpha));
    rung.node.classList.toggle("zero", !alpha);
    rung.start({ ...sampling, messages, steering: sweep[condition] });
    return rung;
  });
  const node = clone("#rungs");
  const holding = held.map((entry) => `, with ${entry.vector_id} ${signed(entry.alpha)}`);
  $(".prompt", node).textContent = prompt;
  $("h2", node).textContent = `Alpha ladder: ${id}${holding.join("")}`;
  $("button", node).onclick = () => showCode(BATCH, request);
  $(".rungs", node).append(...rungs.map((rung) => rung.node));
  $("#turns").append(node);

  whileRunning(new AbortController(), async (signal) => {
    try {
      for await (const cell of batch(request, signal)) {
        const rung = rungs[cell.condition];
        if (cell.error) {
          rung.fail(cell.error.message);
        } else {
          rung.add(cell.text, cell);
          rung.finish(cell.finish_reason);
        }
      }
    } catch (error) {
      for (const rung of rungs.filter((rung) => rung.busy)) rung.interrupt(error, signal);
    }
  });
}
