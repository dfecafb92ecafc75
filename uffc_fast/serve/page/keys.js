// The keyboard. Arrows move the photo under the middle of the stage, and with Shift paint there.

const TOOLS = { b: "brush", e: "eraser", r: "rectangle", l: "lasso", m: "move" };
const ARROWS = { arrowleft: [1, 0], arrowright: [-1, 0], arrowup: [0, 1], arrowdown: [0, -1] };
const STEP = 16; // pixels of the screen

const element = (id) => document.getElementById(id);

/** Whether the control that has the focus has its own use for `key`. */
function belongsToControl(key, target) {
  if (target.matches("input[type=range]")) return key in ARROWS;
  return target.matches("button, input") && (key === " " || key === "enter");
}

export function followKeys(editor) {
  const { view } = editor;
  let isPainting = false;

  function move(direction, paints) {
    if (paints && !editor.stroke) {
      editor.beginStroke(view.middle);
      isPainting = true;
    }
    view.pan(direction.map((sign) => sign * STEP));
    if (isPainting) editor.extendStroke(view.middle);
    editor.set({ cursor: view.middle });
  }

  const withControl = {
    z: (event) => (event.shiftKey ? editor.redo() : editor.undo()),
    y: () => editor.redo(),
    o: () => element("file").click(),
    s: () => element("download").click(),
  };
  const plain = {
    "[": () => editor.resizeBrush(editor.brushSize / 1.2),
    "]": () => editor.resizeBrush(editor.brushSize * 1.2),
    "+": () => element("zoom-in").click(),
    "=": () => element("zoom-in").click(),
    "-": () => element("zoom-out").click(),
    0: () => view.fit(),
    1: () => view.zoom(1 / (view.scale * devicePixelRatio)),
    " ": () => editor.set({ isPanKeyHeld: true }),
    "?": () => element("keys").togglePopover(),
    a: () => element("auto").click(),
    o: () => editor.compare(true),
    enter: () => editor.fill(),
    delete: () => editor.clear(),
    backspace: () => editor.clear(),
  };
  for (const [key, tool] of Object.entries(TOOLS)) plain[key] = () => editor.set({ tool });
  for (const [key, way] of Object.entries(ARROWS)) {
    plain[key] = (event) => move(way, event.shiftKey);
  }

  addEventListener("keydown", (event) => {
    const key = event.key.toLowerCase();
    if (key === "escape") editor.dropStroke();
    // Many layouts need AltGr, which may come as Ctrl and Alt, or Option for the brackets.
    if (event.altKey && key !== "[" && key !== "]") return;
    const action = ((event.ctrlKey || event.metaKey) && !event.altKey ? withControl : plain)[key];
    if (!action || belongsToControl(key, event.target)) return;
    event.preventDefault();
    action(event);
  });

  function release(key) {
    if (key === " ") editor.set({ isPanKeyHeld: false });
    if (key === "o") editor.compare(false);
    if (key === "shift" && isPainting) {
      isPainting = false;
      editor.endStroke();
    }
  }
  addEventListener("keyup", (event) => release(event.key.toLowerCase()));
  addEventListener("blur", () => [" ", "o", "shift"].forEach(release));
}
