/** Keep the visible region covered with previews, until the whole image has an up-to-date result. */

import { startBlurCheck, startPreview } from "./jobs.js";
import { findUncoveredRegion, getHeight, getWidth, intersectRegions, isEmpty } from "./regions.js";
import { addStateListener, describeJob, state, updateState } from "./state.js";

const DEBOUNCE_DELAY_MS = 120;
/** In the result's pixels. It bounds the latency of one preview. */
const MAX_PREVIEW_AREA = 180_000;

export function connectPreviews(viewer) {
  let timer, lastPixelKey;

  function schedulePreview(delayMs) {
    clearTimeout(timer);
    timer = setTimeout(() => {
      timer = undefined;
      if (!state.image || state.pendingPreview) return;
      const region = isPreviewNeeded() && findNextRegion(viewer);
      if (region) startPreview({ ...region, plane_index: state.planeIndex });
      else if (!state.blurCheck && !state.isPreviewPaused && state.settings.blur === "none") startBlurCheck();
    }, delayMs);
  }

  addStateListener(() => {
    const { pixelKey } = describeJob();
    if (pixelKey !== lastPixelKey) schedulePreview(DEBOUNCE_DELAY_MS);
    else if (timer === undefined) schedulePreview(0);
    lastPixelKey = pixelKey;
    if (state.pendingPreview && isObsolete(state.pendingPreview, viewer)) updateState({ pendingPreview: null });
  });
  viewer.map.on("move", () => schedulePreview(DEBOUNCE_DELAY_MS));
  viewer.map.on("moveend", () => {
    updateState({ isPreviewPaused: false });
    schedulePreview(0);
  });
}

function isPreviewNeeded() {
  const { image, run, result, settings } = state;
  const { pixelKey } = describeJob();
  if (!image || state.isPreviewPaused || result?.pixelKey === pixelKey) return false;
  // A preview would only delay the restoration of a small image.
  const isSmall = !image.stack_axes.length && image.width * image.height * settings.scale ** 2 <= MAX_PREVIEW_AREA;
  return !(isSmall && run?.pixelKey === pixelKey);
}

function isObsolete({ pixelKey, region }, viewer) {
  return (
    pixelKey !== describeJob().pixelKey ||
    region.plane_index !== state.planeIndex ||
    !isPreviewNeeded() ||
    isEmpty(intersectRegions(region, viewer.getDetailRegion()))
  );
}

/** The side that is visible comes first. The side behind the original follows unless a run needs the CPU. */
function findNextRegion(viewer) {
  const { pixelKey } = describeJob();
  const coveredRegions = state.previews
    .filter((preview) => preview.pixelKey === pixelKey && preview.region.plane_index === state.planeIndex)
    .map((preview) => preview.region);
  const target = viewer.getDetailRegion();
  let maxArea = MAX_PREVIEW_AREA / state.settings.scale ** 2;
  const findIn = (region) => findUncoveredRegion(region, coveredRegions, viewer.getFocusPoint(), maxArea);
  if (getWidth(target) * getHeight(target) <= maxArea) return findIn(target);
  // Deblurring is slower, and a slider needs a quick first response.
  if (state.settings.blur !== "none" && !coveredRegions.length) maxArea /= 4;
  const visibleSide = { ...target, left: Math.max(target.left, Math.floor(viewer.getDividerColumn())) };
  return findIn(visibleSide) ?? (state.run ? null : findIn(target));
}
