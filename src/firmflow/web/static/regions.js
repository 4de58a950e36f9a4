/** Rectangles {left, top, right, bottom} in the input's pixels, and the order in which previews cover one. */

export const getWidth = (region) => region.right - region.left;
export const getHeight = (region) => region.bottom - region.top;
export const clamp = (value, minimum, maximum) => Math.min(Math.max(value, minimum), maximum);
export const isEmpty = (region) => getWidth(region) <= 0 || getHeight(region) <= 0;

export function intersectRegions(a, b) {
  return {
    left: Math.max(a.left, b.left),
    top: Math.max(a.top, b.top),
    right: Math.min(a.right, b.right),
    bottom: Math.min(a.bottom, b.bottom),
  };
}

/** Returns the part of `region` of at most `width`×`height` whose centre is nearest to `point`. */
export function cropAround(region, point, width, height) {
  [width, height] = [Math.min(Math.ceil(width), getWidth(region)), Math.min(Math.ceil(height), getHeight(region))];
  const left = clamp(Math.round(point.x - width / 2), region.left, region.right - width);
  const top = clamp(Math.round(point.y - height / 2), region.top, region.bottom - height);
  return { left, top, right: left + width, bottom: top + height };
}

function subtractRegion(region, hole) {
  const overlap = intersectRegions(region, hole);
  if (isEmpty(overlap)) return [region];
  return [
    { ...region, right: overlap.left },
    { ...region, left: overlap.right },
    { ...overlap, top: region.top, bottom: overlap.top },
    { ...overlap, top: overlap.bottom, bottom: region.bottom },
  ].filter((part) => !isEmpty(part));
}

/** Returns the uncovered part of `target` that is nearest to `point`, with at most `maxArea` pixels, or null. */
export function findUncoveredRegion(target, coveredRegions, point, maxArea) {
  if (isEmpty(target)) return null;
  const parts = coveredRegions.reduce((rest, hole) => rest.flatMap((part) => subtractRegion(part, hole)), [target]);
  const getDistance = ({ left, top, right, bottom }) =>
    Math.hypot(point.x - clamp(point.x, left, right), point.y - clamp(point.y, top, bottom));
  const [part] = parts.sort((a, b) => getDistance(a) - getDistance(b));
  if (!part) return null;
  // Equal columns leave no narrow remainder, whose margins would cost more than its pixels.
  const height = Math.min(getHeight(part), Math.max(maxArea / getWidth(part), 2 * Math.sqrt(maxArea)));
  return cropAround(part, point, getWidth(part) / Math.ceil((getWidth(part) * height) / maxArea), height);
}
