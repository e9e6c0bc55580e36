// Persists the image and the query across reloads. Both are scoped to the browser tab.

const MAX_STORED_BYTES = 14e6; // Firefox limits a history entry to 16 MB, including the preview.

// A browser may deny storage, and the page works without it.
function ignoreErrors(callback) {
  try {
    return callback();
  } catch {
    return null;
  }
}

// A larger image is stored without its bytes, and is usable only while the server caches it.
function storeImage({ name, sample, scene, size, preview, bytes }) {
  const state = { name, sample, scene, size, preview };
  ignoreErrors(() => history.replaceState(null, ""));
  ignoreErrors(() =>
    history.replaceState(bytes.byteLength > MAX_STORED_BYTES ? state : { ...state, bytes }, ""),
  );
}

const loadStoredImage = () => history.state && Object.assign(new UploadedImage(), history.state);
const storeQuery = (query) =>
  ignoreErrors(() => sessionStorage.setItem("question", JSON.stringify(query)));
const loadStoredQuery = () => ignoreErrors(() => JSON.parse(sessionStorage.getItem("question")));
