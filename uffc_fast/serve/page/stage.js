// Drawing the photo and its paint. Both canvases have the stage's size, whatever the photo's is.

import { drawShape } from "./shapes.js";
import { View } from "./view.js";

/** What shows through a transparent photo. */
function chequerboard(context) {
  const square = Math.round(8 * devicePixelRatio);
  const cell = new OffscreenCanvas(2 * square, 2 * square).getContext("2d");
  cell.fillStyle = "#bbb";
  cell.fillRect(0, 0, 2 * square, 2 * square);
  cell.fillStyle = "#999";
  cell.fillRect(0, 0, square, square);
  cell.fillRect(square, square, square, square);
  return context.createPattern(cell.canvas, "repeat");
}

export class Stage {
  element = document.getElementById("stage");
  view;
  #picture = document.getElementById("picture").getContext("2d");
  #paint = document.getElementById("paint").getContext("2d");
  #ground = chequerboard(this.#picture);
  #isDue = false;
  #scene;

  /** `scene()` gives { session, stroke, isComparing }; `onMove()` follows each change of view. */
  constructor(scene, onMove) {
    this.#scene = scene;
    this.view = new View(() => {
      this.redraw();
      onMove();
    });
    new ResizeObserver(() => {
      this.view.resize(this.element.clientWidth, this.element.clientHeight);
      this.#draw(); // now, or this frame would show the old one stretched
    }).observe(this.element);
  }

  /** Draw again before the next frame. */
  redraw() {
    if (!this.#isDue) requestAnimationFrame(() => this.#draw());
    this.#isDue = true;
  }

  /** A box of the photo as [x, y, width, height] in whole device pixels, so that tiles meet. */
  #onCanvas(box) {
    const corners = [box.slice(0, 2), box.slice(2)].flatMap((point) => this.view.toStage(point));
    const [left, top, right, bottom] = corners.map((edge) => Math.round(edge * devicePixelRatio));
    return [left, top, right - left, bottom - top];
  }

  #draw() {
    this.#isDue = false;
    const width = Math.round(this.element.clientWidth * devicePixelRatio);
    const height = Math.round(this.element.clientHeight * devicePixelRatio);
    for (const { canvas } of [this.#picture, this.#paint]) {
      if (canvas.width !== width || canvas.height !== height) {
        Object.assign(canvas, { width, height });
      }
      canvas.getContext("2d").clearRect(0, 0, width, height);
    }
    const { session, stroke, isComparing } = this.#scene();
    if (!session) return;
    this.#drawPhoto(session, isComparing);
    if (!isComparing) this.#drawPaint(session, stroke);
  }

  #drawPhoto({ photo, tiles }, isComparing) {
    const scale = this.view.scale * devicePixelRatio;
    const level = tiles.levelFor(scale);
    const inView = (layer, at) => tiles.covering(layer, at, this.view.visible);
    const shown = isComparing ? "original" : "current";
    // The whole photo in one tile comes first, and the original last, to be ready for comparing.
    const ahead = photo.isEdited && !isComparing ? inView("original", level) : [];
    tiles.want([...inView("current", photo.levels - 1), ...inView(shown, level), ...ahead]);

    // For tiles that have not come, those of the photo as it is now stand in, or coarser ones.
    const drawn = inView(shown, level);
    if (isComparing) drawn.unshift(...inView("current", level));
    for (let at = level + 1; at < photo.levels && !drawn.every((t) => tiles.bitmap(t)); at++) {
      drawn.unshift(...inView("current", at));
    }
    this.#picture.imageSmoothingEnabled = scale < 4; // closer than that, pixels are what is wanted
    this.#picture.fillStyle = this.#ground;
    for (const tile of drawn.filter((t) => tiles.bitmap(t))) {
      const place = this.#onCanvas(tile.box);
      this.#picture.fillRect(...place);
      this.#picture.drawImage(tiles.bitmap(tile), ...place);
    }
  }

  #drawPaint({ photo, paint }, stroke) {
    const context = this.#paint;
    context.save();
    context.scale(devicePixelRatio, devicePixelRatio);
    context.translate(...this.view.toStage([0, 0]));
    context.scale(this.view.scale, this.view.scale);
    context.beginPath();
    context.rect(0, 0, photo.width, photo.height);
    context.clip();
    for (const shape of paint) drawShape(context, shape);
    if (stroke) drawShape(context, stroke, 2 / this.view.scale);
    context.restore();
  }
}
