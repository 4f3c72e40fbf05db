// The dialog that asks for a key.

import { $ } from "./dom.js";

const dialog = $("#key-dialog");
let answer = null; // requests that are refused together share one question

/** The key, or null if the dialog is dismissed. */
export function askForKey(title, refused) {
  const form = $("form", dialog);
  answer ??= new Promise((resolve) => {
    $("h2", dialog).textContent = title;
    $(".error", dialog).textContent = refused ? "The server did not accept that key." : "";
    dialog.returnValue = "";
    dialog.onclose = () => {
      resolve(dialog.returnValue ? form.elements.key.value.trim() : null);
      form.reset();
      answer = null;
    };
    dialog.showModal();
  });
  return answer;
}
