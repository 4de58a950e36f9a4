/** Changes to the settings and the paint. */

import { Resource, readFile } from "./api.js";
import { allocateRevision, state, updateState } from "./state.js";

/** A message describes the inputs that caused it, so any edit clears it. */
function applyEdit(changes) {
  updateState({ ...changes, error: "", previewError: "", status: "", isPreviewPaused: false });
}

export function changeSettings(changes) {
  applyEdit({ settings: { ...state.settings, ...changes } });
}

export function setBlurParameter(shape, index, value) {
  const { blurParameters } = state.settings;
  changeSettings({ blurParameters: { ...blurParameters, [shape]: blurParameters[shape].with(index, value) } });
}

export function openKernel(file) {
  const resource = new Resource("kernels", allocateRevision(), readFile(file), { name: file.name });
  // Each job that uses the kernel reports a failed upload.
  resource.create().catch(() => {});
  applyEdit({ kernel: { resource, name: file.name } });
}

function describePaintChange(paint) {
  return paint === state.paint ? {} : { paint, undoStack: [...state.undoStack, state.paint], redoStack: [] };
}

export function setStrokes(strokes) {
  applyEdit(describePaintChange({ strokes, revision: allocateRevision() }));
}

function moveThroughHistory(sourceStack, targetStack) {
  if (!state[sourceStack].length) return;
  applyEdit({
    paint: state[sourceStack].at(-1),
    [sourceStack]: state[sourceStack].slice(0, -1),
    [targetStack]: [...state[targetStack], state.paint],
  });
}

export const undoPaint = () => moveThroughHistory("undoStack", "redoStack");
export const redoPaint = () => moveThroughHistory("redoStack", "undoStack");

export function revertToResult() {
  const { settings, kernel, paint } = state.result.inputs;
  applyEdit({ run: null, settings, kernel, ...describePaintChange(paint) });
}
