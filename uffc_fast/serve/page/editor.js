// What the user can do, whichever button, key or gesture asks for it.

import * as api from "./api.js";
import { Session } from "./session.js";
import { beginShape, extendShape, touchesPhoto } from "./shapes.js";
import { Stage } from "./stage.js";
import * as status from "./status.js";
import { clamp } from "./view.js";

const BRUSH_SIZES = [4, 200]; // on the screen, so zooming in makes the brush finer
const UNFILLED = "What is only painted is still in that file. Press Fill to remove it.";

/** It sends "change" whenever anything that the controls show may have changed. */
export class Editor extends EventTarget {
  about = null; // the server's model and limits
  session = null;
  stroke = null; // the shape that is being drawn
  tool = "brush";
  brushSize = 40;
  cursor = null; // where on the stage the brush's outline is
  isAuto = false;
  isComparing = false;
  isPanKeyHeld = false;
  doing = null; // the one call to the server that is under way
  stage = new Stage(() => this, () => this.dispatchEvent(new Event("change")));

  get view() {
    return this.stage.view;
  }

  get activeTool() {
    return this.isPanKeyHeld ? "move" : this.tool;
  }

  /** Whether a call to the server, or a step through the history, may begin. */
  get isFree() {
    return Boolean(this.session) && !this.doing && !this.stroke;
  }

  set(changes = {}) {
    Object.assign(this, changes);
    if (!("cursor" in changes)) this.stage.redraw();
    this.dispatchEvent(new Event("change"));
  }

  /** Run `work`, showing `title` and then any error. Returns whether it succeeded. */
  async #run(doing, title, work) {
    this.set({ doing });
    try {
      await status.showing(title, work);
      return true;
    } catch (error) {
      status.failed(doing, error);
      return false;
    } finally {
      this.set({ doing: null });
    }
  }

  #show(photo) {
    this.session?.tiles.close();
    this.session?.server.close().catch(() => {}); // it may be gone already
    const onLoad = () => this.stage.redraw();
    const onError = (error) => status.failed("show the photo", error);
    sessionStorage.setItem("photo", photo.key);
    this.set({ session: new Session(photo, { onLoad, onError }), stroke: null });
    this.view.show(photo.width, photo.height);
    this.stage.element.focus();
  }

  /** Show the photo that this tab had before a reload, or the one that the server was given. */
  start() {
    return this.#run("open the photo", "Opening", async () => {
      this.set({ about: await api.about() });
      const key = sessionStorage.getItem("photo");
      const earlier = key && (await api.resume(key));
      const photo = earlier || (this.about.hasPhoto && (await api.openGiven()));
      if (photo) this.#show(photo);
    });
  }

  async open(file) {
    if (this.doing) return status.remark("Still working. Open the next photo when this is done.");
    if (this.session?.isUnsaved && !confirm("Your fills are not downloaded. Discard them?")) return;
    await this.#run("open the photo", "Opening", async (onProgress) => {
      const most = this.about?.maxBytes;
      if (file.size > most) throw new Error(`${file.name} is over ${most / 2 ** 20} MiB`);
      this.#show(await api.open(file, onProgress));
    });
  }

  /** Set the size on the screen, and show it where the brush is, or else in the middle. */
  resizeBrush(size) {
    this.set({ brushSize: clamp(size, ...BRUSH_SIZES), cursor: this.cursor ?? this.view.middle });
  }

  /** The brush's width in pixels of the photo. */
  get brushWidth() {
    return clamp(Math.round(this.brushSize / this.view.scale), 1, this.session.photo.maxBrush);
  }

  beginStroke(point) {
    const mayPaint = this.session && (!this.doing || this.doing === "fill") && !this.isComparing;
    if (!mayPaint || this.activeTool === "move") return;
    this.set({ stroke: beginShape(this.tool, this.brushWidth, this.view.toPhoto(point)) });
  }

  extendStroke(point) {
    if (!this.stroke) return;
    extendShape(this.stroke, this.view.toPhoto(point), 2 / this.view.scale);
    this.stage.redraw();
  }

  endStroke() {
    const { stroke, session } = this;
    if (!stroke) return;
    const counts = touchesPhoto(stroke, [session.photo.width, session.photo.height]);
    if (counts) session.add(stroke);
    this.dropStroke();
    if (counts && this.isAuto && stroke.tool !== "eraser") this.fill();
  }

  dropStroke() {
    this.set({ stroke: null });
  }

  clear() {
    if (this.isFree && this.session.paint.length) this.session.clear();
    this.set();
  }

  async fill() {
    if (!this.isFree || !this.session.canFill) return;
    const isFilled = await this.#run("fill", "Filling", () => this.session.fill());
    if (isFilled && this.isAuto) await this.fill(); // what was painted meanwhile
  }

  undo() {
    if (!this.isFree || !this.session.canUndo) return;
    this.#run("undo", "Undoing", () => this.session.undo());
  }

  redo() {
    if (!this.isFree || !this.session.canRedo) return;
    this.#run("redo", "Redoing", () => this.session.redo());
  }

  compare(isHeld) {
    this.set({ isComparing: isHeld && Boolean(this.session?.photo.isEdited) });
  }

  download(format) {
    if (!this.isFree) return;
    this.#run("download", "Preparing the file", async () => {
      const { blob, name, remarks } = await this.session.download(format);
      const href = URL.createObjectURL(blob);
      Object.assign(document.createElement("a"), { href, download: name }).click();
      setTimeout(() => URL.revokeObjectURL(href), 60_000);
      const isUnfilled = format !== "mask" && this.session.canFill;
      status.remark(isUnfilled ? `${UNFILLED} ${remarks}`.trim() : remarks);
    });
  }
}
