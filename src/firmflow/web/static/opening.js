/** The ways to open an image, and the questions that precede the loss of paint or a result. */

import { sendRequest } from "./api.js";
import { connectFileButton, getElement, setText } from "./dom.js";
import { openFile, openImage } from "./jobs.js";
import { state } from "./state.js";

export function connectOpening() {
  const confirmAndOpen = (file) => file && confirmDiscard(() => openFile(file));
  connectFileButton("open", "image-file", confirmAndOpen);
  getElement("example").onclick = () =>
    confirmDiscard(() => openImage("example.png", sendRequest("/example.png"), true));
  for (const type of ["dragover", "drop"]) {
    addEventListener(type, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      if (type === "drop") confirmAndOpen(event.dataTransfer.files[0]);
    });
  }
  addEventListener("beforeunload", (event) => (state.run || describeUnsavedWork()) && event.preventDefault());
}

function describeUnsavedWork() {
  const { paint, result } = state;
  const isPaintSaved = !paint.strokes.length || (result?.isDownloaded && result.inputs.paint === paint);
  const items = [!isPaintSaved && "your paint", result && !result.isDownloaded && "the result, which you have not downloaded"];
  return items.filter(Boolean).join(" and ");
}

function confirmDiscard(onConfirm) {
  const unsavedWork = describeUnsavedWork();
  if (!unsavedWork) return onConfirm();
  const dialog = getElement("discard-dialog");
  setText("discard-question", `Opening another image discards ${unsavedWork}.`);
  dialog.returnValue = "";
  dialog.onclose = () => dialog.returnValue === "discard" && onConfirm();
  dialog.showModal();
}
