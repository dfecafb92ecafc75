// Which part of the photo the stage shows. Points are [x, y]: on the stage, in CSS pixels.

const MARGIN = 16;
const LARGEST_SCALE = 32;

export const clamp = (value, least, most) => Math.min(Math.max(value, least), most);

export class View {
  scale = 1; // CSS pixels for each pixel of the photo
  #photo = [1, 1];
  #stage = [1, 1];
  #centre = [0, 0]; // the point of the photo in the middle of the stage
  #isFitted = true;
  #onChange;

  constructor(onChange) {
    this.#onChange = onChange;
  }

  get middle() {
    return this.#stage.map((side) => side / 2);
  }

  /** The part of the photo's plane on the stage, as [left, top, right, bottom]. */
  get visible() {
    return [...this.toPhoto([0, 0]), ...this.toPhoto(this.#stage)];
  }

  get #fittingScale() {
    const scales = this.#stage.map((side, i) => Math.max(side - 2 * MARGIN, 1) / this.#photo[i]);
    return Math.min(...scales, LARGEST_SCALE);
  }

  toPhoto(point) {
    return point.map((value, i) => (value - this.middle[i]) / this.scale + this.#centre[i]);
  }

  toStage(point) {
    return point.map((value, i) => (value - this.#centre[i]) * this.scale + this.middle[i]);
  }

  show(width, height) {
    this.#photo = [width, height];
    this.fit();
  }

  resize(width, height) {
    this.#stage = [width, height];
    if (this.#isFitted) this.fit();
    else this.#onChange();
  }

  fit() {
    this.scale = this.#fittingScale;
    this.#centre = this.#photo.map((side) => side / 2);
    this.#isFitted = true;
    this.#onChange();
  }

  /** Drag the photo by `offset`. Some of it always stays under the middle of the stage. */
  pan(offset) {
    const moved = this.#centre.map((at, i) => at - offset[i] / this.scale);
    this.#centre = moved.map((at, i) => clamp(at, 0, this.#photo[i]));
    this.#isFitted = false;
    this.#onChange();
  }

  /** Magnify by `factor`, keeping what is under `point` there. */
  zoom(factor, point = this.middle) {
    const held = this.toPhoto(point);
    const least = Math.min(this.#fittingScale / 2, 1 / devicePixelRatio);
    this.scale = clamp(this.scale * factor, least, LARGEST_SCALE);
    this.pan(this.toStage(held).map((value, i) => point[i] - value));
  }
}
