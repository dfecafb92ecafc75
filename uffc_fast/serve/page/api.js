// Calls to the server. Each rejects with an Error whose message can be shown as it is.

const token = new URLSearchParams(location.search).get("token");
const headers = token ? { Authorization: `Bearer ${token}` } : {};
const UNREACHABLE = "the server does not answer; is uffc serve still running?";

function refusal(status, answer) {
  const message = answer?.detail ?? `the server answered with status ${status}`;
  return Object.assign(new Error(message), { status });
}

async function call(method, path, options = {}) {
  const response = await fetch(`api/${path}`, { method, headers, ...options }).catch(() => {
    throw new Error(UNREACHABLE);
  });
  if (!response.ok) throw refusal(response.status, await response.json().catch(() => null));
  return response;
}

async function json(...request) {
  return (await call(...request)).json();
}

async function attachment(...request) {
  const response = await call(...request);
  const [, name] = response.headers.get("Content-Disposition").split("UTF-8''");
  const remarks = decodeURIComponent(response.headers.get("X-Remarks"));
  return { blob: await response.blob(), name: decodeURIComponent(name), remarks };
}

export const about = () => json("GET", "about");
export const openGiven = () => json("POST", "given");

/** The photo under `key`, or a copy if another tab has it, or null if the server has it no more. */
export function resume(key) {
  return json("POST", `photos/${key}/resume`).catch((error) => {
    if (error.status === 404) return null;
    throw error;
  });
}

/** Send a file's own bytes. It is not `fetch`, which cannot tell how far an upload is. */
export function open(file, onProgress) {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open("POST", `api/photos?${new URLSearchParams({ name: file.name })}`);
    for (const header of Object.entries(headers)) request.setRequestHeader(...header);
    request.responseType = "json";
    request.upload.onprogress = (event) => onProgress(event.loaded / event.total);
    request.onerror = () => reject(new Error(UNREACHABLE));
    request.onload = () => {
      if (request.status === 200) resolve(request.response);
      else reject(refusal(request.status, request.response));
    };
    request.send(file);
  });
}

/** The calls for the photo that the server holds under `key`. */
export function photo(key) {
  const at = `photos/${key}`;
  return {
    state: () => json("GET", at),
    close: () => json("DELETE", at),
    leave: () => call("POST", `${at}/leave`, { keepalive: true }),
    fill: (shapes) => json("POST", `${at}/fill`, { body: JSON.stringify(shapes) }),
    undo: () => json("POST", `${at}/undo`),
    redo: () => json("POST", `${at}/redo`),
    result: (format) => attachment("GET", `${at}/result.${format}`),
    mask: (shapes) => attachment("POST", `${at}/mask`, { body: JSON.stringify(shapes) }),
    tile: async (name) => {
      const response = await call("GET", `${at}/tiles/${name}`);
      return createImageBitmap(await response.blob());
    },
  };
}
