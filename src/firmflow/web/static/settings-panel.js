/** The controls that edit `state.settings`. */

import { connectFileButton, createElement, getElement, renderChildren, setText, setValue } from "./dom.js";
import { changeSettings, openKernel, setBlurParameter } from "./edits.js";
import { state } from "./state.js";

const BLUR_SLIDERS = {
  gaussian: [{ label: "Spread, px", max: 16, step: 0.05 }],
  disk: [{ label: "Radius, px", max: 32, step: 0.1 }],
  motion: [
    { label: "Length, px", max: 128, step: 0.1 },
    { label: "Angle, °", max: 180, step: 0.5 },
  ],
};
/** For each control's ID: its setting, and the parser of its value. */
const FIELDS = {
  blur: ["blur", String],
  noise: ["noise", String],
  scale: ["scale", Number],
  depth: ["depth", (text) => Number(text) || text || null],
  "sample-count": ["sampleCount", Number],
};
const CHECKBOXES = { "keep-location": "keepLocation", "separate-planes": "separatePlanes" };

export function connectSettingsPanel() {
  for (const [id, [name, parseValue]] of Object.entries(FIELDS)) {
    getElement(id).oninput = (event) => changeSettings({ [name]: parseValue(event.target.value) });
  }
  for (const [id, name] of Object.entries(CHECKBOXES)) {
    getElement(id).oninput = (event) => changeSettings({ [name]: event.target.checked });
  }
  connectFileButton("choose-kernel", "kernel-file", openKernel);
}

export function renderSettingsPanel() {
  const { settings, image, kernel } = state;
  getElement("settings").disabled = !image;
  for (const [id, [name]] of Object.entries(FIELDS)) setValue(getElement(id), settings[name] ?? "");
  for (const [id, name] of Object.entries(CHECKBOXES)) getElement(id).checked = settings[name];
  getElement("planes-field").hidden = !image?.stack_axes.length;
  getElement("location-field").hidden = !image?.has_location;
  getElement("kernel-field").hidden = settings.blur !== "file";
  setText("kernel-name", kernel?.name ?? "A greyscale image, .npy or text");
  renderBlurSliders(settings.blur, settings.blurParameters[settings.blur]);
}

/** A typed value can exceed a slider's range, so the number field is authoritative and the slider extends. */
function renderBlurSliders(shape, values) {
  const sliders = BLUR_SLIDERS[shape] ?? [];
  renderChildren("blur-parameters", shape, () => sliders.map((slider, index) => createBlurField(shape, index, slider)));
  sliders.forEach(({ max }, index) => {
    const [range, number] = getElement("blur-parameters").children[index].querySelectorAll("input");
    if (document.activeElement !== range) range.max = Math.max(max, values[index]);
    setValue(range, values[index]);
    if (document.activeElement !== number || (number.valueAsNumber || 0) !== values[index]) number.value = values[index];
  });
}

function createBlurField(shape, index, { label, max, step }) {
  const id = `blur-parameter-${index}`;
  const oninput = (event) => setBlurParameter(shape, index, event.target.valueAsNumber || 0);
  const range = createElement("input", { type: "range", min: 0, max, step, ariaLabel: label, oninput });
  const number = createElement("input", { type: "number", id, step: "any", oninput });
  return createElement(
    "div",
    { className: "field" },
    createElement("label", { htmlFor: id }, label),
    createElement("div", { className: "group" }, range, number),
  );
}
