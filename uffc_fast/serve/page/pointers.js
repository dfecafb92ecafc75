// The mouse, pens and fingers on the stage. One pointer paints; two fingers pan and zoom.

const WHEEL_LINE = 33; // pixels, for a browser that counts the wheel in lines

/** The middle of one or two points, and how far apart they are. */
function spread([first, second = first]) {
  const middle = first.map((value, i) => (value + second[i]) / 2);
  return { middle, gap: Math.hypot(first[0] - second[0], first[1] - second[1]) };
}

export function followPointers(editor) {
  const { element } = editor.stage;
  const down = new Map(); // the place of each pointer that is pressed
  const isPanning = () => element.classList.contains("is-panning");

  function place(event) {
    const { left, top } = element.getBoundingClientRect();
    return [event.clientX - left, event.clientY - top];
  }

  element.onpointerdown = (event) => {
    element.setPointerCapture(event.pointerId);
    down.set(event.pointerId, place(event));
    const pans = down.size > 1 || event.button !== 0 || editor.activeTool === "move";
    element.classList.toggle("is-panning", pans);
    if (pans) editor.dropStroke(); // the first finger of two never meant to paint
    else editor.beginStroke(place(event));
  };

  element.onpointermove = (event) => {
    editor.set({ cursor: event.pointerType === "touch" ? null : place(event) });
    if (!down.has(event.pointerId)) return;
    const before = spread([...down.values()]);
    down.set(event.pointerId, place(event));
    const after = spread([...down.values()]);
    if (isPanning()) {
      editor.view.pan(after.middle.map((value, i) => value - before.middle[i]));
      if (before.gap && after.gap) editor.view.zoom(after.gap / before.gap, after.middle);
    } else {
      const passed = event.getCoalescedEvents?.() ?? []; // only over HTTPS or on localhost
      for (const each of [...passed, event]) editor.extendStroke(place(each));
    }
  };

  element.onpointerup = element.onpointercancel = (event) => {
    if (!down.delete(event.pointerId)) return;
    if (event.type === "pointerup") editor.endStroke();
    else editor.dropStroke();
    if (!down.size) element.classList.remove("is-panning");
  };

  element.onpointerleave = () => editor.set({ cursor: null });
  element.oncontextmenu = (event) => event.preventDefault();

  function onWheel(event) {
    event.preventDefault();
    const unit = event.deltaMode ? WHEEL_LINE : 1;
    // With Shift some systems turn the wheel sideways. A trackpad's pinch comes with Ctrl.
    if (event.shiftKey) {
      const turn = unit * (event.deltaY || event.deltaX);
      editor.resizeBrush(editor.brushSize * Math.exp(-turn / 600));
    } else {
      const isPinch = event.ctrlKey && Math.abs(unit * event.deltaY) < 50;
      editor.view.zoom(Math.exp((-unit * event.deltaY) / (isPinch ? 100 : 400)), place(event));
    }
  }
  element.addEventListener("wheel", onWheel, { passive: false });
}
