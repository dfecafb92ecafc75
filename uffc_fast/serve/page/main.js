// Puts the page together, and tells the server whether it is still there.

import { followControls } from "./controls.js";
import { Editor } from "./editor.js";
import { followFiles } from "./files.js";
import { followKeys } from "./keys.js";
import { followPointers } from "./pointers.js";

const HEARTBEAT_MS = 60_000;

const editor = new Editor();
followControls(editor);
followFiles(editor);
followKeys(editor);
followPointers(editor);
editor.start();

// If either call fails, the next thing that the user does says so.
setInterval(() => editor.session?.server.state().catch(() => {}), HEARTBEAT_MS);
addEventListener("pagehide", () => editor.session?.server.leave().catch(() => {}));
addEventListener("beforeunload", (event) => {
  if (editor.session?.isUnsaved) event.preventDefault();
});
