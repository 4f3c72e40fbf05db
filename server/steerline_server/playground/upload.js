// The dialog that uploads a vector.

import { putVector } from "./api.js";
import { $ } from "./dom.js";

const dialog = $("#upload-dialog");
const form = $("form", dialog);
const { file, vector, replace, any_model } = form.elements;

export function offerUpload(onStored) {
  $("#open-upload").onclick = () => {
    form.reset();
    $(".error", form).textContent = "";
    dialog.showModal();
  };
  file.onchange = () => {
    const stem = file.files[0]?.name.replace(/\.[^.]*$/, "").toLowerCase() ?? "";
    vector.value = stem.replace(/[^a-z0-9_.-]+/g, "_").replace(/^[_.-]+|[_.-]+$/g, "").slice(0, 64);
  };
  form.onsubmit = async (event) => {
    event.preventDefault();
    const options = { replace: replace.checked, any_model: any_model.checked };
    try {
      await onStored(await putVector(vector.value, file.files[0], options));
      dialog.close();
    } catch (error) {
      $(".error", form).textContent = error.message;
    }
  };
}
