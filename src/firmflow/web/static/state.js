/**
 * The tab's only state. Controls render it, and the server holds only the resources that it references.
 *
 * Each request is tagged with a new revision and stored in a slot, such as `opening` or `run`. Its
 * response is applied only if the slot still has that revision. Emptying a slot therefore cancels the request.
 */

/** The part of the state that belongs to one image, with its initial values. */
export function createImageState() {
  return {
    image: null,
    settings: {
      blur: "none",
      blurParameters: { gaussian: [1.5], disk: [3], motion: [9, 0] },
      noise: "",
      scale: 1,
      separatePlanes: false,
      sampleCount: 0,
      depth: null,
      keepLocation: false,
    },
    kernel: null,
    paint: { strokes: [], revision: 0 },
    undoStack: [],
    redoStack: [],
    run: null,
    result: null,
    pendingPreview: null,
    previews: [],
    blurCheck: null,
    isPreviewPaused: false,
    previewError: "",
    error: "",
    status: "",
    view: "compare",
    dividerFraction: 0.5,
    planeIndex: 0,
    tool: "pan",
  };
}

export let state = { ...createImageState(), opening: null, brushSize: 24, isOffline: false };
let revision = 0;
const listeners = [];

export const allocateRevision = () => ++revision;
export const addStateListener = (listener) => listeners.push(listener);
export const isCurrent = (slot, resource) => state[slot]?.resource.revision === resource.revision;

export function updateState(changes) {
  const previousResources = collectResources();
  state = { ...state, ...changes };
  const resources = collectResources();
  for (const resource of previousResources) if (!resources.has(resource)) resource.release();
  for (const listener of listeners) listener();
}

function collectResources() {
  const { image, opening, kernel, run, result, pendingPreview, previews, blurCheck } = state;
  const owners = [image, opening, kernel, run, result, pendingPreview, ...previews, blurCheck];
  owners.push(run?.inputs.kernel, result?.inputs.kernel);
  return new Set(owners.filter(Boolean).map((owner) => owner.resource));
}

/**
 * Returns the job's description, without the strokes. Equal `pixelKey`s give the same restored values, and
 * equal `fileKey`s give the same downloads.
 */
export function describeJob() {
  const { settings, paint, image } = state;
  const kernel = settings.blur === "file" ? state.kernel : null;
  const measurement = {
    blur: settings.blur,
    blur_parameters: settings.blurParameters[settings.blur] ?? [],
    noise: settings.noise.trim(),
    scale: settings.scale,
    separate_planes: settings.separatePlanes,
  };
  const output = { sample_count: settings.sampleCount, depth: settings.depth, keep_location: settings.keepLocation };
  const uploads = { image: image?.resource.revision, kernel: kernel?.resource.revision };
  const pixelKey = JSON.stringify([uploads, measurement, paint.strokes.length && paint.revision]);
  return { uploads, settings: { ...measurement, ...output }, pixelKey, fileKey: pixelKey + JSON.stringify(output) };
}

/** Returns the result or the previews to display. Either is out of date only if nothing newer exists. */
export function selectDisplayedJobs() {
  const { result, planeIndex } = state;
  const previews = state.previews.filter((preview) => preview.region.plane_index === planeIndex);
  const isResultDisplayed = result && (result.pixelKey === describeJob().pixelKey || !previews.length);
  return isResultDisplayed ? [result] : previews;
}

/** Returns `state.view`, or "compare" if the displayed jobs have no such layer. */
export function getEffectiveView() {
  return selectDisplayedJobs()[0]?.layers.includes(state.view) ? state.view : "compare";
}
