// The buttons and the slider: what each does, and keeping them true to the editor.

import { isRound } from "./shapes.js";

const ZOOM_STEP = Math.SQRT2;

const element = (id) => document.getElementById(id);
const toolButtons = document.querySelectorAll("#tools button");

function showText(id, text) {
  if (element(id).textContent !== text) element(id).textContent = text;
}

function showTitle({ about, session }) {
  const model = about ? (about.model ?? "no model") : "";
  if (!session) return showText("details", model);
  const { name, width, height, bits } = session.photo;
  showText("name", name);
  showText("tab-title", `${name} · uffc`);
  showText("pixels", `${width} × ${height}`);
  showText("details", ` · ${bits}-bit · ${model}`);
}

function showCursor(editor) {
  const { cursor, activeTool, session, view } = editor;
  element("cursor").hidden = !session || !cursor || activeTool === "move" || editor.isComparing;
  if (element("cursor").hidden) return;
  const side = `${isRound(activeTool) ? editor.brushWidth * view.scale : 7}px`;
  const [left, top] = cursor.map((value) => `${value}px`);
  Object.assign(element("cursor").style, { left, top, width: side, height: side });
}

function show(editor) {
  const { session, doing } = editor;
  const isIdle = session && !doing;
  const enabled = {
    open: !doing,
    choose: !doing,
    download: isIdle,
    undo: isIdle && session.canUndo,
    redo: isIdle && session.canRedo,
    clear: isIdle && session.paint.length,
    fill: isIdle && session.canFill,
    compare: session?.photo.isEdited,
    size: isRound(editor.tool),
  };
  for (const [id, isEnabled] of Object.entries(enabled)) element(id).disabled = !isEnabled;
  for (const button of toolButtons) {
    button.setAttribute("aria-pressed", button.dataset.tool === editor.activeTool);
  }
  document.body.classList.toggle("has-photo", Boolean(session));
  document.body.classList.toggle("is-filling", doing === "fill");
  editor.stage.element.dataset.tool = editor.activeTool;
  element("compare").setAttribute("aria-pressed", editor.isComparing);
  element("comparing").hidden = !editor.isComparing;
  element("size").value = editor.brushSize;
  showText("fit", `${Math.round(100 * editor.view.scale * devicePixelRatio)}%`);
  showTitle(editor);
  showCursor(editor);
}

/** Tell `onHold` when `button` is pressed, by a pointer or a key, and when it is let go. */
function followHolding(button, onHold) {
  button.onpointerdown = (event) => {
    button.setPointerCapture(event.pointerId);
    onHold(true);
  };
  button.onkeydown = ({ key }) => {
    if (key === " " || key === "Enter") onHold(true);
  };
  button.onlostpointercapture = button.onkeyup = button.onblur = () => onHold(false);
  button.oncontextmenu = (event) => event.preventDefault(); // which a long press would open
}

export function followControls(editor) {
  for (const name of ["undo", "redo", "clear", "fill"]) {
    element(name).onclick = () => editor[name]();
  }
  for (const button of toolButtons) {
    button.onclick = () => editor.set({ tool: button.dataset.tool });
  }
  element("zoom-in").onclick = () => editor.view.zoom(ZOOM_STEP);
  element("zoom-out").onclick = () => editor.view.zoom(1 / ZOOM_STEP);
  element("fit").onclick = () => editor.view.fit();
  element("size").oninput = ({ target }) => editor.resizeBrush(target.valueAsNumber);
  element("size").onchange = () => editor.set({ cursor: null });
  element("auto").onchange = ({ target }) => editor.set({ isAuto: target.checked });
  followHolding(element("compare"), (isHeld) => editor.compare(isHeld));

  // A click leaves the focus on the photo, so that Enter fills and presses no button again.
  addEventListener("click", ({ detail, target }) => {
    if (detail && !target.closest("#keys, [popovertarget]")) editor.stage.element.focus();
  });
  editor.addEventListener("change", () => show(editor));
}
