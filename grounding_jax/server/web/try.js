// The interactive page of `serve`: its state and event handlers.

const DEBOUNCE_MS = 150; // The delay after the last keystroke before a query is sent.
const COPIED_LABEL_MS = 2000; // How long the button shows "Copied".
const MAX_FEW_MATCHES = 2; // With at most this many matches besides the examples, advice is shown.
const URL_PATTERN = /^(https?|file|data|blob):\S+$/;
const resultElements = createResultElements();
const form = getElement("question");
let currentImage = null,
  currentResult = null,
  debounceTimer,
  copiedTimer;
let showsBestGuess = false,
  inputError = "", // Describes a rejected image or example, until the next input.
  masksNeedDownload = Boolean(data.mask_megabytes);
let examples = [],
  isExampleMode = false,
  usesExampleThreshold = false;
// "Like a box" has a separate text, and a query with examples has a separate threshold.
let inactiveText = "",
  inactiveThreshold = data.like_threshold;
// The request ids prevent a slow response from replacing a later one.
let latestImageRequestId = 0,
  latestQueryId = 0,
  isUploading = false;

function setStatus(message, className = "") {
  Object.assign(getElement("status"), { textContent: message, className });
  document.querySelector("main").setAttribute("aria-busy", className === "busy");
}

// `loadImage` returns the UploadedImage. Files and samples share one sequence of request ids.
async function selectImage(loadImage) {
  const requestId = ++latestImageRequestId;
  isUploading = true;
  setStatus("Looking at the photo…", "busy");
  const result = await loadImage().catch((error) => error);
  if (requestId !== latestImageRequestId) return;
  isUploading = false;
  if (result instanceof Error) return reportInputError(result.message);
  storeImage(result);
  setExamples([]);
  setCurrentImage(result);
  // On a phone, the keyboard would cover a sample's result.
  if (!result.sample) getElement("text").focus();
  runQuery();
}

function reportInputError(message) {
  inputError = message;
  return currentImage ? runQuery() : setStatus(inputError, "error");
}

const selectFile = (file) => file && selectImage(() => UploadedImage.from(file));

function setCurrentImage(image) {
  [currentImage, inputError, showsBestGuess] = [image, "", false];
  getElement("name").textContent = currentImage.name;
  getElement("picture").hidden = getElement("tools").hidden = false;
  resultElements.viewer.loadImage(currentImage.preview, currentImage.size);
  renderResult(null);
}

async function runQuery() {
  clearTimeout(debounceTimer);
  const requestId = ++latestQueryId,
    queriedImage = currentImage,
    query = readQuery();
  storeQuery(query);
  if (isUploading) return;
  if (!currentImage) return setStatus("Choose a photo, or try a sample.");
  if (!query.examples.length && !query.text.trim()) {
    renderResult(null);
    const dragHint = matchMedia("(pointer: coarse)").matches
      ? "Touch and hold, then drag a box around one object."
      : "Drag a box around one object.";
    const hint = isExampleMode ? dragHint : "Type what to find, or drag a box.";
    return setStatus(inputError || hint, inputError && "error");
  }
  const maskStatus = masksNeedDownload
    ? `Downloading ${data.mask_megabytes} MB for masks…`
    : "Finding, with masks…";
  setStatus(query.masks ? maskStatus : "Finding…", "busy");
  const response = await queriedImage.fetchPredictions(query).catch((error) => error);
  if (requestId !== latestQueryId || queriedImage !== currentImage || isUploading) return;
  if (response.exampleIndex !== undefined) {
    setExamples(examples.filter((box) => box !== query.examples[response.exampleIndex]));
    return reportInputError(`Dropped ${response.message}`);
  }
  if (response instanceof Error) {
    if (response.status) renderResult(null); // The displayed boxes would belong to another query.
    return setStatus(response.message, "error");
  }
  if (
    masksNeedDownload &&
    response.phrases.some(({ found: predictions }) => predictions.some(({ mask }) => mask))
  ) {
    masksNeedDownload = false;
    getElement("download").style.visibility = "hidden";
  }
  renderResult({ query, response });
  const status = formatResultStatus(response.phrases) + formatAdvice(query, response);
  setStatus(inputError || status, inputError && "error");
}

const readQuery = () => ({
  text: getElement("text").value,
  mode: form.mode.value,
  threshold: getElement("threshold").valueAsNumber,
  masks: getElement("masks").checked,
  examples: isExampleMode ? examples : [],
});

function setMode(mode) {
  form.mode.value = mode;
  if (isExampleMode === (mode === "like")) return;
  const text = getElement("text");
  [inactiveText, text.value] = [text.value, inactiveText];
  isExampleMode = !isExampleMode;
  setExamples(examples);
}

// Sets the examples, and updates the controls that depend on them.
function setExamples(boxes) {
  examples = boxes;
  const [activeExamples, threshold] = [readQuery().examples, getElement("threshold")];
  if (usesExampleThreshold !== activeExamples.length > 0) {
    [inactiveThreshold, threshold.value] = [threshold.value, inactiveThreshold];
    usesExampleThreshold = !usesExampleThreshold;
    renderThreshold();
  }
  getElement("text").placeholder = usesExampleThreshold
    ? "Words that must fit too (optional)"
    : "What to find";
  getElement("examples").replaceChildren(
    ...activeExamples.map((_, index) => {
      const properties = { className: "link", onclick: () => removeExamples(index, 1) };
      const button = createElement("button", properties, `Remove example ${index + 1}`);
      return createElement("li", {}, button);
    }),
  );
}

// A box drawn in another mode starts a new list of examples, and later boxes are appended.
function addExample(box) {
  const previousExamples = readQuery().examples;
  if (previousExamples.length >= data.max_examples)
    return reportInputError(`The limit is ${data.max_examples} examples. Remove one first.`);
  setMode("like");
  setExamples([...previousExamples, box]);
  renderResult(null);
  scheduleQuery();
}

// The pressed button is removed or disabled, so the focus moves to the next example or to the mode.
function removeExamples(startIndex, count) {
  setExamples(examples.toSpliced(startIndex, count));
  const buttons = getElement("examples").querySelectorAll("button");
  const nextButton = buttons[Math.min(startIndex, buttons.length - 1)];
  (nextButton || form.querySelector("[name=mode]:checked")).focus({ preventScroll: true });
  renderResult(null);
  scheduleQuery();
}

// Adds an example from the keyboard. The table is about to be replaced, so the focus moves.
const createExampleButton = ({ box }) =>
  createElement(
    "button",
    {
      className: "link",
      onclick: () => {
        addExample(box);
        getElement("clear").focus({ preventScroll: true });
      },
    },
    "More like this",
  );

function formatResultStatus(phrases) {
  const count = phrases.filter(({ found: predictions }) => predictions.length).length;
  if (!count) return "Not found.";
  if (phrases.length > 1) return `Found ${count} of ${phrases.length} phrases.`;
  const [{ found: predictions, count: matchCount }] = phrases;
  return matchCount > predictions.length
    ? `${matchCount} fit. This is the best.`
    : `Found ${predictions.length}.`;
}

function formatAdvice({ examples: boxes, threshold }, { phrases }) {
  const matchCount = sumValues(phrases.map(({ found: predictions }) => predictions.length));
  if (!boxes.length || matchCount > boxes.length + MAX_FEW_MATCHES) return "";
  return ` If it misses some, add an example${threshold ? ", or lower the threshold" : ""}.`;
}

function renderThreshold() {
  getElement("level").textContent = getElement("threshold").valueAsNumber.toFixed(2);
}

function renderResult(result) {
  const { phrases, warnings } = result ? result.response : { phrases: [], warnings: [] };
  const options = {
    showsBestGuess,
    extraMarks: readQuery().examples.map(buildExampleMark),
    createActionButton: createExampleButton,
  };
  const text = result ? result.query.text : "";
  const view = renderPredictions(resultElements, text, phrases, options);
  getElement("sentence").hidden = !text.trim();
  currentResult = result && { ...result, view };
  getElement("answer").hidden = !result;
  Object.assign(getElement("warnings"), {
    textContent: warnings.join(" "),
    hidden: !warnings.length,
  });
  for (const id of ["copy", "save"]) getElement(id).disabled = !result;
  // Example queries have no trace.
  getElement("why").disabled = !result || result.query.examples.length > 0;
  getElement("clear").disabled = !readQuery().examples.length;
  getElement("guess").disabled = !phrases.some(
    ({ found: predictions, others: alternatives }) => !predictions.length && alternatives.length,
  );
  getElement("guess").setAttribute("aria-pressed", showsBestGuess);
  getElement("copy").classList.remove("done");
  getElement("exported").replaceChildren();
}

// A new query hides the best guess, which is displayed only on request.
function scheduleQuery(delayMs = 0) {
  [showsBestGuess, inputError] = [false, ""];
  renderThreshold();
  storeQuery(readQuery());
  clearTimeout(debounceTimer);
  debounceTimer = setTimeout(runQuery, delayMs);
}

async function openExplanation() {
  const tab = window.open(); // Opened first: a browser allows a popup only during the click.
  try {
    (tab || window).location = await currentImage.getExplanationUrl(currentResult.query);
  } catch (error) {
    if (tab) tab.close();
    setStatus(error.message, "error");
  }
}

async function copyJson() {
  const text = exportJson(
    currentImage,
    currentResult.query,
    currentResult.response.phrases,
    showsBestGuess,
  );
  try {
    await navigator.clipboard.writeText(text);
    getElement("copy").classList.add("done");
    clearTimeout(copiedTimer);
    copiedTimer = setTimeout(() => getElement("copy").classList.remove("done"), COPIED_LABEL_MS);
  } catch {
    // The Clipboard API is unavailable on a page from another host.
    const textarea = createElement("textarea", { value: text, readOnly: true });
    getElement("exported").replaceChildren(
      createElement("label", {}, "The JSON is selected, for you to copy.", textarea),
    );
    textarea.select();
  }
}

async function savePng() {
  const download = `${currentImage.name.replace(/\.[^.]*$/, "")}-boxes.png`;
  const entries = buildLegendEntries(
    currentResult.query,
    currentResult.response.phrases,
    showsBestGuess,
  );
  createElement("a", {
    href: await exportPng(resultElements.viewer, currentResult.view, entries),
    download,
  }).click();
}

function runSample({ photo: name, mode, text }) {
  setMode(mode);
  getElement("text").value = text;
  window.scrollTo(0, 0);
  if (currentImage && currentImage.sample === name && !isUploading) return scheduleQuery();
  selectImage(async () =>
    UploadedImage.from(new File([await (await sendRequest(`samples/${name}`)).blob()], name), name),
  );
}

// Handles a paste or a drop. A word processor adds an image of the copied text, and a file manager
// adds the file's name.
function handleTransfer(event, transfer) {
  const [file] = transfer.files;
  const text = transfer.getData("text/plain").trim() || transfer.getData("text/uri-list").trim();
  if (file && (!text || text.endsWith(file.name) || URL_PATTERN.test(text))) {
    event.preventDefault();
    selectFile(file);
  } else if (URL_PATTERN.test(text)) {
    event.preventDefault();
    reportInputError("This page opens no addresses. Copy or save the image, and use that.");
  } else if (text && (event.type === "drop" || event.target !== getElement("text"))) {
    getElement("text").value = text.replace(/\s+/g, " ");
    scheduleQuery();
  }
}

function restoreState(query, storedImage) {
  if (query) {
    setMode(query.mode);
    setExamples(query.examples);
    getElement("text").value = query.text;
    [getElement("threshold").value, getElement("masks").checked] = [query.threshold, query.masks];
  }
  if (storedImage) setCurrentImage(storedImage);
  scheduleQuery();
}

getElement("pick").onclick = () => getElement("file").click();
getElement("file").onchange = ({ target }) => {
  selectFile(target.files[0]);
  target.value = ""; // Otherwise, selecting the same file again would fire no event.
};
getElement("text").oninput = getElement("threshold").oninput = () => scheduleQuery(DEBOUNCE_MS);
for (const choice of form.mode)
  choice.onchange = () => {
    setMode(choice.value);
    scheduleQuery();
  };
getElement("masks").onchange = () => scheduleQuery();
getElement("clear").onclick = () => removeExamples(0, examples.length);
enableBoxDrawing(resultElements.viewer, addExample);
form.onsubmit = (event) => {
  event.preventDefault();
  scheduleQuery();
};
getElement("guess").onclick = () => {
  showsBestGuess = !showsBestGuess;
  renderResult(currentResult);
};
getElement("why").onclick = openExplanation;
getElement("copy").onclick = copyJson;
getElement("save").onclick = savePng;
for (const button of getElement("samples").querySelectorAll("button"))
  button.onclick = () => runSample(button.dataset);
document.onpaste = (event) => handleTransfer(event, event.clipboardData);
document.ondragover = (event) => {
  event.preventDefault();
  document.body.classList.add("over");
};
document.ondragleave = () => document.body.classList.remove("over");
document.ondrop = (event) => {
  event.preventDefault();
  document.body.classList.remove("over");
  handleTransfer(event, event.dataTransfer);
};
restoreState(loadStoredQuery(), loadStoredImage());
