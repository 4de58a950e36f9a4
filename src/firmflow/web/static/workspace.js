/** The controls around the viewer: views, zoom, the divider, stack planes and paint tools. */

import { config } from "./api.js";
import { createElement, getElement, renderChildren, setText, setValue } from "./dom.js";
import { redoPaint, setStrokes, undoPaint } from "./edits.js";
import { clamp } from "./regions.js";
import { describeJob, getEffectiveView, selectDisplayedJobs, state, updateState } from "./state.js";

const PAN_HINT = "To move, hold Space or use two fingers.";
const TOOL_HINTS = {
  pan: "Drag to move. Scroll or pinch to zoom.",
  missing: `Paint over dust or scratches to fill them in. ${PAN_HINT}`,
  region: `Paint the only part to restore. ${PAN_HINT}`,
  erase: `Remove paint. ${PAN_HINT}`,
};
const DIVIDER_STEPS = { ArrowLeft: -0.05, ArrowDown: -0.05, ArrowRight: 0.05, ArrowUp: 0.05, Home: -1, End: 1 };

export function connectWorkspace(viewer, brush) {
  for (const name of ["view", "tool"]) {
    for (const input of document.getElementsByName(name)) input.onchange = () => updateState({ [name]: input.value });
  }
  getElement("zoom-in").onclick = () => viewer.map.zoomIn();
  getElement("zoom-out").onclick = () => viewer.map.zoomOut();
  getElement("zoom-fit").onclick = () => viewer.zoomToFit();
  getElement("zoom-actual").onclick = () => viewer.zoomToActualSize();
  getElement("undo").onclick = undoPaint;
  getElement("redo").onclick = redoPaint;
  getElement("clear").onclick = () => state.paint.strokes.length && setStrokes([]);
  getElement("brush-size").oninput = (event) => {
    updateState({ brushSize: event.target.valueAsNumber });
    brush.showOutlineAtCentre(true);
  };
  getElement("brush-size").onblur = () => brush.showOutlineAtCentre(false);
  addEventListener("keydown", handleHistoryShortcut);
  connectDivider();
  const colours = config.error_palette.map((colour) => `rgb(${colour})`);
  getElement("error-gradient").style.background = `linear-gradient(to right, ${colours})`;
  setText("error-maximum", `${config.max_error_levels} or more`);
}

/** A text field keeps the browser's own undo. */
function handleHistoryShortcut(event) {
  if (!(event.ctrlKey || event.metaKey) || event.target.matches("[type=text], [type=number], dialog *")) return;
  const action = { z: event.shiftKey ? redoPaint : undoPaint, y: redoPaint }[event.key.toLowerCase()];
  if (!action) return;
  event.preventDefault();
  action();
}

function connectDivider() {
  const divider = getElement("divider");
  const moveDivider = (fraction) => updateState({ dividerFraction: clamp(fraction, 0, 1) });
  divider.onpointerdown = (event) => divider.setPointerCapture(event.pointerId);
  divider.onpointermove = (event) => {
    const { left, width } = getElement("viewer").getBoundingClientRect();
    if (divider.hasPointerCapture(event.pointerId)) moveDivider((event.clientX - left) / width);
  };
  divider.onkeydown = (event) => {
    if (!(event.key in DIVIDER_STEPS)) return;
    event.preventDefault();
    moveDivider(state.dividerFraction + DIVIDER_STEPS[event.key]);
  };
}

export function renderWorkspace(viewer) {
  const { image } = state;
  getElement("welcome").hidden = Boolean(image);
  for (const id of ["view-toolbar", "viewer", "paint-toolbar"]) getElement(id).hidden = !image;
  if (!image) return;
  const contrastNote = image.is_stretched ? " · contrast stretched for display" : "";
  setText("image-name", `${image.name} · ${image.width}×${image.height}${contrastNote}`);
  renderViews(viewer);
  renderStackSliders();
  for (const input of document.getElementsByName("tool")) input.checked = input.value === state.tool;
  setText("tool-hint", TOOL_HINTS[state.tool]);
  setValue(getElement("brush-size"), state.brushSize);
  // A disabled button would lose the keyboard focus.
  getElement("undo").ariaDisabled = !state.undoStack.length;
  getElement("redo").ariaDisabled = !state.redoStack.length;
  getElement("clear").ariaDisabled = !state.paint.strokes.length;
}

function renderViews(viewer) {
  const [job] = selectDisplayedJobs();
  const view = getEffectiveView();
  for (const input of document.getElementsByName("view")) {
    input.checked = input.value === view;
    input.disabled = input.value !== "compare" && !job?.layers.includes(input.value);
    input.parentElement.hidden = input.disabled && input.value.startsWith("sample");
  }
  const divider = getElement("divider");
  divider.hidden = !job || view !== "compare";
  divider.style.left = `${100 * state.dividerFraction}%`;
  divider.ariaValueNow = Math.round(100 * state.dividerFraction);
  getElement("before-label").hidden = view !== "compare";
  const label = formatAfterLabel(job, viewer);
  getElement("after-label").hidden = !label;
  setText("after-label", label);
  getElement("error-legend").hidden = view !== "error";
  setText("error-description", selectDisplayedJobs().find((item) => item.error_description)?.error_description ?? "");
}

function formatAfterLabel(job, viewer) {
  if (state.pendingPreview) return "Updating the preview…";
  if (!job) return "";
  if (job.pixelKey !== describeJob().pixelKey) return "Out of date";
  if (job.region) return viewer.isDetailRegionPartial() ? "Preview, inside the frame" : "Preview";
  return document.querySelector("[name=view]:checked:not([value=compare])")?.parentElement.textContent ?? "Restored";
}

/** One slider for each stack axis. `planeIndex` is their row-major index. */
function renderStackSliders() {
  const axes = state.image.stack_axes;
  const toolbar = getElement("stack-toolbar");
  const selectPlane = () => {
    const sliders = [...toolbar.querySelectorAll("input")];
    const planeIndex = sliders.reduce((index, slider) => index * slider.max + slider.valueAsNumber - 1, 0);
    updateState({ planeIndex, isPreviewPaused: false });
  };
  toolbar.hidden = !axes.length;
  renderChildren("stack-toolbar", axes, () =>
    axes.map(({ label, length }) => {
      const slider = createElement("input", { type: "range", min: 1, max: length, ariaLabel: label, oninput: selectPlane });
      return createElement("label", { className: "group" }, label, slider, createElement("span"));
    }),
  );
  let remainder = state.planeIndex;
  for (const slider of [...toolbar.querySelectorAll("input")].reverse()) {
    setValue(slider, (remainder % slider.max) + 1);
    slider.nextElementSibling.textContent = `${slider.value} of ${slider.max}`;
    remainder = Math.floor(remainder / slider.max);
  }
}
