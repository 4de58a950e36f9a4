/** The image viewer: a Leaflet map whose coordinates are the input's pixels, with a clipped pane for results. */

import { config } from "./api.js";
import { getElement, setText } from "./dom.js";
import { clamp, cropAround, getHeight, getWidth, intersectRegions } from "./regions.js";
import { getEffectiveView, selectDisplayedJobs, state } from "./state.js";

const { L } = globalThis;
const MAX_ZOOM = 6;
/** In the result's pixels. It bounds the previewed area on a high-resolution screen. */
const MAX_DETAIL_SIZE = 1536;
/** Covers any layer coordinate. */
const CLIP_EXTENT = 10 ** 7;

const toBounds = ({ left, top, right, bottom }) => L.latLngBounds([top, left], [bottom, right]);
const toPoint = ({ lat, lng }) => ({ x: lng, y: lat });
export const getImageRegion = () => ({ left: 0, top: 0, right: state.image.width, bottom: state.image.height });

export class Viewer {
  #layersByUrl = new Map();
  #displayedImage = null;
  #focusPoint = null;
  #isFitted = false;
  #onLoadError;
  #previewFrame = L.rectangle(L.latLngBounds([0, 0], [0, 0]), { color: "white", weight: 1, fill: false, interactive: false });

  constructor(onLoadError) {
    this.#onLoadError = onLoadError;
    this.map = L.map("map", {
      crs: L.extend({}, L.CRS.Simple, { transformation: new L.Transformation(1, 0, 1, 0) }),
      center: [0, 0],
      zoom: 0,
      minZoom: -16,
      maxZoom: MAX_ZOOM,
      zoomSnap: 0,
      keyboardPanDelta: 40,
      attributionControl: false,
      zoomControl: false,
      boxZoom: false,
      doubleClickZoom: false,
      fadeAnimation: false,
      trackResize: false,
    });
    this.map.createPane("after").style.zIndex = 300;
    this.map.on("move zoom", () => this.#renderViewport());
    this.map.on("movestart", () => {
      this.#focusPoint = null;
      this.#isFitted = false;
    });
    this.map.on("moveend", () => this.#keepImageInView());
    new ResizeObserver(() => this.#handleResize()).observe(this.map.getContainer());
  }

  render() {
    if (!state.image) return;
    if (this.#displayedImage !== state.image) {
      this.#displayedImage = state.image;
      this.map.invalidateSize();
      this.zoomToFit();
    }
    const view = getEffectiveView();
    const layers = new Map();
    const addLayer = (resource, name, createLayer) => {
      const url = `${resource.url}/layers/${name}`;
      const onError = () => this.#layersByUrl.has(url) && this.#onLoadError();
      layers.set(url, this.#layersByUrl.get(url) ?? createLayer(url).on("error tileerror", onError));
    };
    addLayer(state.image.resource, `original/${state.planeIndex}`, (url) => createTileLayer(url, 1, "tilePane"));
    for (const { resource, region, inputs } of selectDisplayedJobs()) {
      addLayer(resource, `${view === "compare" ? "restored" : view}/${region ? 0 : state.planeIndex}`, (url) =>
        region
          ? L.imageOverlay(url, toBounds(region), { pane: "after" })
          : createTileLayer(url, inputs.settings.scale, "after"),
      );
    }
    for (const [url, layer] of this.#layersByUrl) if (!layers.has(url)) layer.remove();
    for (const layer of layers.values()) layer.addTo(this.map);
    this.#layersByUrl = layers;
    this.#renderViewport();
  }

  reloadLayers() {
    for (const layer of this.#layersByUrl.values()) layer.remove();
    this.#layersByUrl.clear();
    this.render();
  }

  /** A magnification above 2 is an integer, so that the pixels are equal in size. */
  zoomToFit() {
    const { width, height } = state.image;
    const size = this.map.getSize();
    const ratio = Math.min(size.x / width, size.y / height) * devicePixelRatio;
    const zoom = Math.min(Math.log2((ratio > 2 ? Math.floor(ratio) : ratio) / devicePixelRatio), MAX_ZOOM);
    this.map.options.minZoom = Math.min(zoom, -Math.log2(devicePixelRatio)) - 1;
    this.map.setView([height / 2, width / 2], zoom, { reset: true });
    this.#isFitted = true;
  }

  zoomToActualSize() {
    const { x, y } = this.getFocusPoint();
    this.map.setView([y, x], Math.log2(state.settings.scale / devicePixelRatio), { reset: true });
  }

  /** Returns the centre of the view, or the last painted point if the view has not moved since. */
  getFocusPoint() {
    return this.#focusPoint ?? toPoint(this.map.getCenter());
  }

  setFocusPoint(point) {
    this.#focusPoint = point;
  }

  /** Returns the part of the visible region that would remain visible at 1:1. */
  getDetailRegion() {
    const { x, y } = this.map.getSize();
    const toInputPixels = (length) => Math.min(length * devicePixelRatio, MAX_DETAIL_SIZE) / state.settings.scale + 2;
    return cropAround(this.#getVisibleRegion(), this.getFocusPoint(), toInputPixels(x), toInputPixels(y));
  }

  isDetailRegionPartial() {
    const [detail, visible] = [this.getDetailRegion(), this.#getVisibleRegion()];
    return getWidth(detail) < getWidth(visible) || getHeight(detail) < getHeight(visible);
  }

  /** Returns the container x-coordinate at which the result starts. */
  getDividerOffset() {
    return getEffectiveView() === "compare" ? Math.round(state.dividerFraction * this.map.getSize().x) : 0;
  }

  getDividerColumn() {
    return this.toImagePoint([this.getDividerOffset(), 0]).x;
  }

  toImagePoint(containerPoint) {
    return toPoint(this.map.containerPointToLatLng(containerPoint));
  }

  /** Returns the number of CSS pixels for each of the input's. */
  getMagnification() {
    return 2 ** this.map.getZoom();
  }

  #getVisibleRegion() {
    const [start, end] = [this.toImagePoint([0, 0]), this.toImagePoint(this.map.getSize())];
    const [left, top, right, bottom] = [Math.floor(start.x), Math.floor(start.y), Math.ceil(end.x), Math.ceil(end.y)];
    return intersectRegions({ left, top, right, bottom }, getImageRegion());
  }

  #renderViewport() {
    const left = this.map.containerPointToLayerPoint([this.getDividerOffset(), 0]).x;
    const clipPath = `rect(${-CLIP_EXTENT}px ${CLIP_EXTENT}px ${CLIP_EXTENT}px ${left}px)`;
    this.map.getPane("after").style.clipPath = clipPath;
    const ratio = (this.getMagnification() * devicePixelRatio) / state.settings.scale;
    const isInteger = Math.abs(ratio - Math.max(1, Math.round(ratio))) < 1e-6;
    getElement("map").classList.toggle("pixelated", isInteger || ratio > 3);
    if (selectDisplayedJobs()[0]?.region && this.isDetailRegionPartial()) {
      this.#previewFrame.setBounds(toBounds(this.getDetailRegion())).addTo(this.map);
    } else this.#previewFrame.remove();
    setText("zoom", `${Math.round(100 * ratio)}%`);
  }

  #keepImageInView() {
    if (!state.image) return;
    const { x, y } = toPoint(this.map.getCenter());
    const [nearestX, nearestY] = [clamp(x, 0, state.image.width), clamp(y, 0, state.image.height)];
    if (Math.hypot(x - nearestX, y - nearestY) * this.getMagnification() > 2) {
      this.map.panTo([nearestY, nearestX], { animate: false });
    }
  }

  #handleResize() {
    if (!state.image) return;
    const wasFitted = this.#isFitted;
    const previousSize = this.map.getSize();
    this.map.invalidateSize({ pan: false });
    if (wasFitted && !previousSize.equals(this.map.getSize())) this.zoomToFit();
  }
}

/** A tile has two pixels for each CSS pixel, so it stays sharp between zoom levels and on a dense screen. */
function createTileLayer(url, scale, pane) {
  return L.tileLayer(`${url}/{level}/{x}/{y}`, {
    pane,
    level: ({ z }) => -z - 1,
    tileSize: config.tile_size / 2,
    bounds: toBounds(getImageRegion()),
    minZoom: -Infinity,
    maxNativeZoom: Math.floor(Math.log2(scale)) - 1,
    updateWhenIdle: false,
  });
}
