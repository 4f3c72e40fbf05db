// Two conversations with the same user turns, one of them steered.

import { chat } from "./api.js";
import { $, clone } from "./dom.js";
import { Reply } from "./reply.js";
import { whileRunning } from "./running.js";

const turns = [];
const streams = new WeakMap(); // reply: its latest stream's controller

export function say(prompt, steering, { opening, sampling }) {
  // A turn that either side failed is left out of both, so that they stay comparable.
  const answered = turns.filter((turn) => turn.replies.every((r) => r.text && !r.failed));
  const node = clone("#turn");
  const replies = [new Reply("Unsteered"), new Reply("Steered")];
  $(".prompt", node).textContent = prompt;
  $(".pair", node).append(...replies.map((reply) => reply.node));
  $("#turns").append(node);
  turns.push({ prompt, replies, node });
  replies.forEach((reply, side) => {
    const history = answered.flatMap((turn) => [
      { role: "user", content: turn.prompt },
      { role: "assistant", content: turn.replies[side].text },
    ]);
    const messages = [...opening, ...history, { role: "user", content: prompt }];
    // An empty list, unlike no field, also turns off the server's default steering.
    stream(reply, { ...sampling, messages, steering: side ? steering : [] });
  });
}

/** Write the last steered reply again, unless a ladder has come after it. */
export function redo(steering) {
  const turn = turns.at(-1);
  if (turn?.node !== $("#turns").lastElementChild) return;
  const reply = turn.replies[1];
  stream(reply, { ...reply.request, steering });
}

export function forget() {
  turns.length = 0;
}

function stream(reply, request) {
  const controller = new AbortController();
  streams.get(reply)?.abort();
  streams.set(reply, controller);
  reply.start(request);
  whileRunning(controller, async (signal) => {
    try {
      let reason;
      for await (const chunk of chat(request, signal)) {
        reply.add(chunk.choices[0]?.delta.content ?? "", chunk);
        reason ??= chunk.choices[0]?.finish_reason;
      }
      reply.finish(reason);
    } catch (error) {
      if (streams.get(reply) === controller) reply.interrupt(error, signal);
    }
  });
}
