/** Open images and run restorations. A response that belongs to an older revision is dropped. */

import { NotFoundError, Resource, readFile, sleep } from "./api.js";
import { allocateRevision, createImageState, describeJob, isCurrent, state, updateState } from "./state.js";

const RUN_POLL_INTERVAL_MS = 200;
const PREVIEW_POLL_INTERVAL_MS = 50;
const MAX_PREVIEW_COUNT = 64;
const MAX_ATTEMPT_COUNT = 4;
const EXAMPLE_MOTION_BLUR = [17, 30];

/** Replaces the image and all its state, but only once the server has read the new one. */
export async function openImage(name, content, isExample = false) {
  const resource = new Resource("images", allocateRevision(), content, { name });
  updateState({ opening: { resource, name }, error: "", status: "" });
  let changes;
  try {
    const image = { ...(await resource.create()), resource, name, isExample };
    changes = { ...createImageState(), image, planeIndex: findMiddlePlane(image.stack_axes) };
    if (isExample) {
      changes.settings.blur = "motion";
      changes.settings.blurParameters.motion = EXAMPLE_MOTION_BLUR;
    }
  } catch (error) {
    changes = { error: error.message };
  }
  if (isCurrent("opening", resource)) updateState({ ...changes, opening: null });
}

export const openFile = (file) => openImage(file.name, readFile(file));

function findMiddlePlane(stackAxes) {
  return stackAxes.reduce((index, { length }) => index * length + Math.floor(length / 2), 0);
}

export function canStartRun() {
  const { fileKey } = describeJob();
  return Boolean(state.image) && !state.opening && state.run?.fileKey !== fileKey && state.result?.fileKey !== fileKey;
}

export async function startRun() {
  const run = { ...createJob("image"), startTime: performance.now(), progress: 0 };
  updateState({ run, error: "", previewError: "", status: "", isPreviewPaused: false });
  // The visible region's preview must be queued first, because the server can suspend a run only between layers.
  await sleep(0);
  await Promise.allSettled([state.pendingPreview?.resource.creation]);
  const onProgress = ({ progress }) => updateState({ run: { ...run, progress } });
  const response = await waitForJob("run", run, RUN_POLL_INTERVAL_MS, onProgress);
  if (!isCurrent("run", run.resource)) return;
  const { fileKey } = describeJob();
  const isUpToDate = run.fileKey === fileKey;
  if (state.result?.fileKey === fileKey) return updateState({ run: null });
  if (response.status === "failed") return updateState({ run: null, error: isUpToDate ? response.error : "" });
  const seconds = ((performance.now() - run.startTime) / 1000).toFixed(1);
  const remark = response.findings.some((finding) => finding.is_warning) ? " See the warning below." : "";
  updateState({
    run: null,
    result: { ...run, ...response },
    status: isUpToDate ? `Restored in ${seconds} s.${remark}` : "",
    ...(isUpToDate && { previews: [], pendingPreview: null, previewError: "", ...copyEstimatedBlur(response) }),
  });
}

export function stopRun() {
  updateState({ run: null, pendingPreview: null, isPreviewPaused: true, status: "Stopped." });
}

export async function startPreview(region) {
  const preview = { ...createJob(region), region };
  updateState({ pendingPreview: preview });
  const response = await waitForJob("pendingPreview", preview, PREVIEW_POLL_INTERVAL_MS);
  if (!isCurrent("pendingPreview", preview.resource)) return;
  if (!response.layers?.length) {
    const message = response.status === "failed" ? { previewError: response.error } : { status: response.findings[0].text };
    return updateState({ pendingPreview: null, previews: [], isPreviewPaused: true, ...message });
  }
  const retainedPreviews = state.previews.filter(({ pixelKey }) => pixelKey === preview.pixelKey);
  updateState({
    pendingPreview: null,
    previewError: "",
    previews: [...retainedPreviews, { ...preview, ...response }].slice(-MAX_PREVIEW_COUNT),
    ...copyEstimatedBlur(response),
  });
}

export async function startBlurCheck() {
  const blurCheck = { ...createJob("blur_check"), findings: [] };
  updateState({ blurCheck });
  const response = await waitForJob("blurCheck", blurCheck, RUN_POLL_INTERVAL_MS);
  if (isCurrent("blurCheck", blurCheck.resource)) updateState({ blurCheck: { ...blurCheck, ...response } });
}

/** Returns the changes that copy an automatic blur to its shape's sliders. */
function copyEstimatedBlur({ estimated_blur: blur }) {
  if (!blur) return {};
  const blurParameters = { ...state.settings.blurParameters, [blur.shape]: blur.parameters };
  return { settings: { ...state.settings, blurParameters } };
}

function createJob(target) {
  const { uploads, settings, pixelKey, fileKey } = describeJob();
  const body = JSON.stringify({ ...uploads, settings: { ...settings, strokes: state.paint.strokes }, target });
  return {
    resource: new Resource("jobs", allocateRevision(), body),
    inputs: { settings: state.settings, kernel: state.kernel, paint: state.paint },
    pixelKey,
    fileKey,
  };
}

/** Submits `job`, and polls it while it is in `slot`. Returns its last response, and never throws. */
async function waitForJob(slot, job, pollIntervalMs, onProgress = () => {}) {
  const { resource, inputs } = job;
  for (let attempt = 1; ; attempt++) {
    try {
      if (inputs.settings.blur === "file") await inputs.kernel?.resource.creation;
      let response = await resource.create();
      while (isCurrent(slot, resource) && ["queued", "running"].includes(response.status)) {
        onProgress(response);
        await sleep(pollIntervalMs);
        response = await resource.read();
      }
      return response;
    } catch (error) {
      const canRetry = error instanceof NotFoundError && isCurrent(slot, resource) && attempt < MAX_ATTEMPT_COUNT;
      if (!canRetry) return { status: "failed", error: error.message };
      await recoverUploads();
    }
  }
}

let recovery = null;

/** Waits for the server. If it has restarted, uploads the files again. */
export function recoverUploads() {
  return (recovery ??= uploadIfMissing().finally(() => (recovery = null)));
}

async function uploadIfMissing() {
  const { image, kernel, run } = state;
  const isMissing = await image.resource.read().then(() => false, (error) => error instanceof NotFoundError);
  if (!isMissing || !isCurrent("image", image.resource)) return;
  const status = state.result ? "The server restarted, and lost the result. Press Restore." : "";
  updateState({ result: null, previews: [], status });
  const uploads = new Set([image, kernel, run?.inputs.kernel].filter(Boolean));
  await Promise.allSettled([...uploads].map((upload) => upload.resource.create()));
}
