// One reply on the page: its request, its text and the server's receipt.

import { CHAT } from "./api.js";
import { showCode } from "./code.js";
import { colour, uncolour } from "./colour.js";
import { $, clone, element, signed } from "./dom.js";

const ENDINGS = { length: "cut at the token limit", stopped: "stopped" };

export class Reply {
  constructor(title) {
    this.node = clone("#reply");
    $("h3", this.node).textContent = title;
    $(".code", this.node).onclick = () => showCode(CHAT, this.request);
  }

  start(request) {
    Object.assign(this, { request, text: "", usage: null, receipt: null, failed: false });
    uncolour(this);
    for (const part of this.node.querySelectorAll(".receipt, .error, .facts")) part.replaceChildren();
    this.node.ariaBusy = "true";
  }

  get busy() {
    return this.node.ariaBusy === "true";
  }

  /** The label comes from the receipt, so it says what the server did, not what was asked. */
  add(text, { usage, steering = [] }) {
    if (!this.receipt) {
      if (this.request.steering.length && !steering.length) {
        throw new Error("The reply has no steering receipt. Check that no proxy drops the field.");
      }
      this.receipt = steering;
      $(".receipt", this.node).replaceChildren(...steering.map(badge));
    }
    this.usage = usage;
    this.text += text;
    $(".text", this.node).append(text);
  }

  finish(reason) {
    const count = this.usage?.completion_tokens ?? 0;
    const facts = [count === 1 ? "1 token" : `${count} tokens`, ENDINGS[reason]];
    $(".facts", this.node).textContent = facts.filter(Boolean).join(" · ");
    this.node.ariaBusy = "false";
    if (this.text) colour(this);
  }

  fail(message) {
    this.failed = true;
    $(".error", this.node).textContent = message;
    this.node.ariaBusy = "false";
  }

  /** For a stream that threw, which stopping it also does. */
  interrupt(error, signal) {
    if (signal.aborted) this.finish("stopped");
    else this.fail(error.message);
  }
}

function badge({ vector_id, alpha, layers, sha256 }) {
  const title = `layer ${layers.join(", ")}, sha256:${sha256}`;
  return element("code", { textContent: `${vector_id} ${signed(alpha)}`, title });
}
