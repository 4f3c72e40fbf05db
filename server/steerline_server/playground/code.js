// The dialog that shows a request as code.

import { hasKey } from "./api.js";
import { $ } from "./dom.js";
import { curl, python } from "./snippets.js";

const dialog = $("#code-dialog");
const form = $("form", dialog);

export function showCode(path, request) {
  const root = new URL(".", location).href;
  const code = { curl: curl(root, path, request, hasKey()), python: python(root, request) };
  form.onchange = () => {
    $("pre", form).textContent = code[form.elements.language.value];
    $("output", form).value = "";
  };
  form.onchange();
  dialog.showModal();
}

form.onsubmit = async (event) => {
  event.preventDefault();
  try {
    await navigator.clipboard.writeText($("pre", form).textContent);
    $("output", form).value = "Copied.";
  } catch {
    // Over plain HTTP, only a page on localhost has a clipboard.
    getSelection().selectAllChildren($("pre", form));
    $("output", form).value = "Selected. Press Ctrl+C or ⌘C.";
  }
};
