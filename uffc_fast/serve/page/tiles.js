// The photo's previews: which tiles a view needs, fetching those, and forgetting the others.

import { clamp } from "./view.js";

const AT_ONCE = 4; // of a browser's six connections, which leaves room for a fill
const SPARE = 96; // tiles that are kept though not in view, at 1 MiB each
const RETRY_MS = 2000;

const overlap = (a, b) => a[0] < b[2] && b[0] < a[2] && a[1] < b[3] && b[1] < a[3];

export class Tiles {
  #loaded = new Map(); // by name, the least recently wanted first
  #loading = new Map();
  #wanted = [];
  #photo;
  #source;

  /** `source` has `load(name)`, which gives a bitmap, `onLoad()` and `onError(error)`. */
  constructor(photo, source) {
    this.#photo = photo;
    this.#source = source;
  }

  /** The coarsest level that looks sharp at this many device pixels to each of the photo's. */
  levelFor(scale) {
    return clamp(Math.floor(0.25 - Math.log2(scale)), 0, this.#photo.levels - 1);
  }

  /** The tiles of a layer and a level that `box` touches. Each has a name and its own box. */
  covering(layer, level, box) {
    const { width, height, tile } = this.#photo;
    const side = tile * 2 ** level;
    const first = (edge) => Math.max(Math.floor(edge / side), 0) * side;
    const tiles = [];
    for (let top = first(box[1]); top < Math.min(box[3], height); top += side) {
      for (let left = first(box[0]); left < Math.min(box[2], width); left += side) {
        tiles.push({
          name: `${layer}/${level}/${left / side}/${top / side}`,
          layer,
          box: [left, top, Math.min(left + side, width), Math.min(top + side, height)],
        });
      }
    }
    return tiles;
  }

  bitmap(tile) {
    return this.#loaded.get(tile.name)?.bitmap;
  }

  /** Fetch these, in this order, in place of those that were wanted before. */
  want(tiles) {
    this.#wanted = tiles;
    for (const { name } of tiles) {
      const kept = this.#loaded.get(name);
      if (this.#loaded.delete(name)) this.#loaded.set(name, kept);
    }
    for (const name of this.#loaded.keys()) {
      if (this.#loaded.size > tiles.length + SPARE) this.#forget(name);
    }
    this.#fetchMore();
  }

  /** The photo has changed in `box`. Tiles in view stay until all of their successors are here. */
  async refresh(box) {
    const isStale = (tile) => tile.layer === "current" && overlap(tile.box, box);
    const inView = this.#wanted.filter(isStale);
    const fresh = await Promise.allSettled(inView.map((tile) => this.#source.load(tile.name)));
    for (const tile of this.#loaded.values()) if (isStale(tile)) this.#forget(tile.name);
    for (const tile of this.#loading.values()) if (isStale(tile)) this.#loading.delete(tile.name);
    fresh.forEach(({ value }, i) => value && this.#keep(inView[i], value));
  }

  /** Fetch no more, and give the memory back. */
  close() {
    this.#wanted = [];
    this.#loading.clear();
    for (const name of this.#loaded.keys()) this.#forget(name);
  }

  #keep(tile, bitmap) {
    this.#loaded.set(tile.name, { ...tile, bitmap });
  }

  #forget(name) {
    this.#loaded.get(name).bitmap.close();
    this.#loaded.delete(name);
  }

  #fetchMore() {
    for (const tile of this.#wanted) {
      const isMissing = !this.#loaded.has(tile.name) && !this.#loading.has(tile.name);
      if (isMissing && this.#loading.size < AT_ONCE) this.#fetch({ ...tile });
    }
  }

  async #fetch(tile) {
    const isAwaited = () => this.#loading.get(tile.name) === tile;
    this.#loading.set(tile.name, tile);
    try {
      const bitmap = await this.#source.load(tile.name);
      if (isAwaited()) this.#keep(tile, bitmap);
      this.#source.onLoad();
    } catch (error) {
      if (isAwaited()) this.#source.onError(error);
      await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
    }
    if (isAwaited()) this.#loading.delete(tile.name);
    this.#fetchMore();
  }
}
