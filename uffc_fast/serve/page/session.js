// One open photo: the server's word on it, its tiles, and one history of strokes and fills.

import * as api from "./api.js";
import { Tiles } from "./tiles.js";

// A step of the history is a shape, or one of these, each of which leaves no paint.
const CLEAR = "clear";
const FILL = "fill";

export class Session {
  #steps;
  #done; // how many of the steps are; the rest can be redone
  #savedRevision = 0;

  /** `photo` is the server's state and key. `listeners` has the tiles' `onLoad` and `onError`. */
  constructor(photo, listeners) {
    this.server = api.photo(photo.key);
    this.tiles = new Tiles(photo, { load: this.server.tile, ...listeners });
    this.photo = photo;
    // After a reload the fills are still on the server, without their paint.
    this.#steps = Array(photo.undoable + photo.redoable).fill(FILL);
    this.#done = photo.undoable;
  }

  /** The shapes that are painted and not yet filled. */
  get paint() {
    const done = this.#steps.slice(0, this.#done);
    return done.slice(done.findLastIndex((step) => step === CLEAR || step === FILL) + 1);
  }

  get canFill() {
    return this.paint.some((shape) => shape.tool !== "eraser");
  }

  get canUndo() {
    return this.#done > 0 && (this.#steps[this.#done - 1] !== FILL || this.photo.undoable > 0);
  }

  get canRedo() {
    return this.#done < this.#steps.length;
  }

  get isUnsaved() {
    return this.photo.isEdited && this.photo.revision !== this.#savedRevision;
  }

  add(step) {
    this.#steps.length = this.#done;
    this.#done = this.#steps.push(step);
  }

  clear() {
    this.add(CLEAR);
  }

  /** Strokes that are added while it runs come after it, and stay as paint. */
  async fill() {
    const at = this.#done;
    await this.#follow(this.server.fill(this.paint));
    this.#steps.length = this.#done++;
    this.#steps.splice(at, 0, FILL);
  }

  /** Undoing a fill brings its paint back, to be mended and filled again. */
  async undo() {
    if (this.#steps[this.#done - 1] === FILL) await this.#follow(this.server.undo());
    this.#done--;
  }

  async redo() {
    if (this.#steps[this.#done] === FILL) await this.#follow(this.server.redo());
    this.#done++;
  }

  /** The file of the result in `format`, or of the mask. */
  async download(format) {
    if (format === "mask") return this.server.mask(this.paint);
    const file = await this.server.result(format);
    this.#savedRevision = this.photo.revision;
    return file;
  }

  async #follow(change) {
    const photo = await change;
    // A call whose answer was lost may have changed any other part.
    const isNext = photo.revision === this.photo.revision + 1;
    await this.tiles.refresh(isNext ? photo.changed : [0, 0, photo.width, photo.height]);
    this.photo = photo;
  }
}
