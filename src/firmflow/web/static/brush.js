/** Painting by mouse, touch or keyboard, and the canvas that displays the strokes. */

import { getElement } from "./dom.js";
import { setStrokes } from "./edits.js";
import { clamp, getHeight, getWidth } from "./regions.js";
import { describeJob, selectDisplayedJobs, state } from "./state.js";
import { getImageRegion } from "./viewer.js";

const STROKE_COLOURS = { missing: "#ff2d75", region: "#21d4fd", erase: "black" };

export class Brush {
  #viewer;
  #canvas = getElement("paint");
  #touchIds = new Set();
  /** Either {pointerId, stroke} or {pointerId, panOrigin}. */
  #gesture = null;
  #isSpacePressed = false;
  /** The outline's position in the container, or "centre" for the keyboard. */
  #cursor = null;
  #frameRequest = 0;

  constructor(viewer) {
    this.#viewer = viewer;
    const container = viewer.map.getContainer();
    container.onpointerdown = (event) => this.#startGesture(event);
    container.onpointermove = (event) => this.#continueGesture(event);
    container.onpointerup = container.onpointercancel = (event) => this.#endGesture(event);
    container.onpointerleave = () => this.#moveCursor(null);
    container.oncontextmenu = (event) => event.preventDefault();
    container.onkeydown = (event) => this.#handleKey(event);
    container.onfocus = () => container.matches(":focus-visible") && this.#moveCursor("centre");
    container.onblur = () => this.#cursor === "centre" && this.#moveCursor(null);
    for (const type of ["keydown", "keyup", "blur"]) addEventListener(type, (event) => this.#trackSpaceKey(event));
    viewer.map.on("move zoom resize", () => this.render());
  }

  render() {
    const isPainting = state.tool !== "pan" && !this.#isSpacePressed;
    this.#viewer.map.dragging[state.tool === "pan" ? "enable" : "disable"]();
    getElement("map").classList.toggle("painting", isPainting);
    const { x, y } = this.#cursor === "centre" ? this.#getCentre() : (this.#cursor ?? {});
    const outline = getElement("brush-outline");
    outline.hidden = !isPainting || !this.#cursor;
    const size = `${Math.max(state.brushSize, this.#viewer.getMagnification())}px`;
    Object.assign(outline.style, { left: `${x}px`, top: `${y}px`, width: size, height: size });
    cancelAnimationFrame(this.#frameRequest);
    this.#frameRequest = requestAnimationFrame(() => state.image && this.#drawCanvas());
  }

  /** Shows the outline while its size is adjusted, when no pointer is over the image. */
  showOutlineAtCentre(isShown) {
    this.#moveCursor(isShown ? "centre" : null);
  }

  #getCentre() {
    return this.#viewer.map.getSize().divideBy(2);
  }

  #moveCursor(cursor) {
    this.#cursor = cursor;
    this.render();
  }

  #trackSpaceKey(event) {
    if (event.type !== "blur" && event.code !== "Space") return;
    const canPan = state.tool !== "pan" && this.#cursor !== null;
    const isPressed = event.type === "keydown" && canPan && !event.target.matches("[type=text]");
    if (isPressed || this.#isSpacePressed) event.preventDefault();
    this.#isSpacePressed = isPressed;
    this.render();
  }

  #handleKey(event) {
    if (event.key.startsWith("Arrow")) this.#moveCursor("centre");
    if (event.key === "Enter" && state.tool !== "pan") this.#commitStroke(this.#createStroke(this.#getCentre()));
  }

  #createStroke(containerPoint) {
    const { x, y } = this.#viewer.toImagePoint(containerPoint);
    return { tool: state.tool, radius: state.brushSize / 2 / this.#viewer.getMagnification(), points: [[x, y]] };
  }

  #commitStroke(stroke) {
    const [x, y] = stroke.points.at(-1);
    this.#viewer.setFocusPoint({ x, y });
    setStrokes([...state.paint.strokes, stroke]);
  }

  #startGesture(event) {
    if (state.tool === "pan") return;
    const { pointerId } = event;
    const point = this.#viewer.map.mouseEventToContainerPoint(event);
    if (event.pointerType === "touch") this.#touchIds.add(pointerId);
    event.currentTarget.setPointerCapture(pointerId);
    // A second finger starts a pinch, which Leaflet handles, so the first finger's stroke is discarded.
    if (this.#touchIds.size > 1) this.#gesture = null;
    else if (event.button !== 0 || this.#isSpacePressed) this.#gesture = { pointerId, panOrigin: point };
    else this.#gesture = { pointerId, image: state.image, stroke: this.#createStroke(point) };
    this.#moveCursor(this.#gesture && point);
  }

  #continueGesture(event) {
    const point = this.#viewer.map.mouseEventToContainerPoint(event);
    const gesture = this.#gesture?.pointerId === event.pointerId ? this.#gesture : {};
    if (gesture.panOrigin) {
      this.#viewer.map.panBy(gesture.panOrigin.subtract(point), { animate: false });
      gesture.panOrigin = point;
    } else if (gesture.stroke) {
      gesture.stroke.points.push(...this.#createStroke(point).points);
    }
    if (state.tool !== "pan" && this.#touchIds.size < 2) this.#moveCursor(point);
  }

  #endGesture(event) {
    this.#touchIds.delete(event.pointerId);
    if (this.#gesture?.pointerId !== event.pointerId) return;
    const { stroke, image } = this.#gesture;
    this.#gesture = null;
    if (stroke && event.type === "pointerup" && image === state.image) this.#commitStroke(stroke);
    this.render();
  }

  /** Between strokes, paint is hidden over an up-to-date result. The Move tool also hides it over the original. */
  #drawCanvas() {
    const size = this.#viewer.map.getSize().multiplyBy(devicePixelRatio).round();
    [this.#canvas.width, this.#canvas.height] = [size.x, size.y];
    const context = this.#canvas.getContext("2d");
    const origin = this.#viewer.toImagePoint([0, 0]);
    const factor = this.#viewer.getMagnification() * devicePixelRatio;
    context.setTransform(factor, 0, 0, factor, -origin.x * factor, -origin.y * factor);
    context.beginPath();
    context.rect(0, 0, state.image.width, state.image.height);
    context.clip();
    context.lineCap = context.lineJoin = "round";
    const activeStroke = this.#gesture?.stroke;
    for (const stroke of state.paint.strokes.concat(activeStroke ?? [])) drawStroke(context, stroke);
    if (activeStroke) return;
    const { pixelKey } = describeJob();
    for (const job of selectDisplayedJobs().filter((job) => job.pixelKey === pixelKey)) {
      const region = { ...(job.region ?? getImageRegion()) };
      if (state.tool !== "pan") region.left = clamp(this.#viewer.getDividerColumn(), region.left, region.right);
      context.clearRect(region.left, region.top, getWidth(region), getHeight(region));
    }
  }
}

function drawStroke(context, { tool, radius, points }) {
  context.globalCompositeOperation = tool === "erase" ? "destination-out" : "source-over";
  context.strokeStyle = context.fillStyle = STROKE_COLOURS[tool];
  context.lineWidth = Math.max(1, 2 * radius);
  context.beginPath();
  context.arc(...points[0], context.lineWidth / 2, 0, 2 * Math.PI);
  context.fill();
  context.beginPath();
  for (const point of points) context.lineTo(...point);
  context.stroke();
}
