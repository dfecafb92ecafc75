// Files in and out: the picker, dropping, pasting, and the menu of downloads.

import * as status from "./status.js";

const element = (id) => document.getElementById(id);

const FORMATS = {
  png: ["PNG", "Lossless: only what you filled changes"],
  tif: ["TIFF", "Lossless: only what you filled changes"],
  webp: ["WebP", "Lossless, and smaller"],
  jpg: ["JPEG", "Lossy: every pixel changes a little"],
  mask: ["Mask", "What you painted, white on black"],
};
const PATCHED_JPEG = ["JPEG", "Only the filled blocks are encoded again"];

function menuItem(editor, format) {
  const isPatched = format === "jpg" && editor.session.photo.isJpeg;
  const [title, note] = isPatched ? PATCHED_JPEG : FORMATS[format];
  const button = document.createElement("button");
  button.append(title, Object.assign(document.createElement("small"), { textContent: note }));
  button.onclick = () => {
    element("formats").hidePopover();
    editor.download(format);
  };
  return button;
}

export function followFiles(editor) {
  function open(files) {
    if (files.length === 1) editor.open(files[0]);
    else status.remark(files.length ? "Open one photo at a time." : "That holds no photo.");
  }

  element("open").onclick = element("choose").onclick = () => element("file").click();
  element("file").onchange = ({ target }) => {
    if (target.files.length) open([...target.files]);
    target.value = ""; // so that the same file can be chosen again
  };
  addEventListener("paste", (event) => open([...event.clipboardData.files]));

  function onDrag(event) {
    event.preventDefault(); // or the browser would leave the page for the file
    document.body.classList.toggle("is-dropping", event.type === "dragover");
    if (event.type === "drop") open([...event.dataTransfer.files]);
  }
  for (const type of ["dragover", "dragleave", "drop"]) addEventListener(type, onDrag);

  element("formats").addEventListener("beforetoggle", ({ target, newState }) => {
    if (newState !== "open") return;
    const formats = [...editor.session.photo.formats, "mask"];
    target.replaceChildren(...formats.map((format) => menuItem(editor, format)));
    target.firstChild.autofocus = true;
  });
}
