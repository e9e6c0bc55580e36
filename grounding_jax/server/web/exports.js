// Exports predictions as JSON, and as a PNG with a legend below the image.

// In pixels, before any zoom.
const LEGEND_STYLE = { size: 15, lineHeight: 22, margin: 10, minWidth: 360 };

// A best guess is never in `groundings`, so that no consumer treats it as a prediction.
function exportJson(image, { text, threshold, examples }, phrases, showsBestGuess) {
  const omitPolygon = ({ polygon, ...fields }) => fields;
  const missingPhrases = phrases
    .filter(({ found: predictions }) => !predictions.length)
    .map(({ label, span, others: [guess] }) => ({
      label,
      span,
      ...(showsBestGuess && guess && { best_guess: { box: guess.box, score: guess.score } }),
    }));
  return JSON.stringify({
    photo: image.name,
    width: image.size[0],
    height: image.size[1],
    text,
    threshold,
    ...(examples.length && { like: examples.map((box) => ({ box })) }),
    groundings: phrases.flatMap(({ found: predictions }) => predictions.map(omitPolygon)),
    not_found: missingPhrases,
  });
}

// Returns the legend's entries, each with its colour.
function buildLegendEntries({ text }, phrases, showsBestGuess) {
  const entries = phrases.map(
    ({ label, found: predictions, others: alternatives }, phraseIndex) => {
      const scores = predictions.map(({ score }) => score.toFixed(2));
      const guess =
        showsBestGuess && alternatives.length ? " (the dashed box is only its best guess)" : "";
      const rangeText = `${predictions.length} found, from ${scores.at(-1)} to ${scores[0]}`;
      const result = predictions.length > 1 ? rangeText : scores[0] || `not found${guess}`;
      return [
        `${phrases.length > 1 ? `${phraseIndex + 1} ` : ""}${isolateBidiText(label)}: ${result}`,
        getColour(phraseIndex),
      ];
    },
  );
  const isOnlyPhrase = phrases.length === 1 && phrases[0].label === text.trim();
  return isOnlyPhrase || !text.trim() ? entries : [[isolateBidiText(text), "white"], ...entries];
}

function wrapText(context, text, width) {
  const fitsWidth = (piece) => context.measureText(piece).width <= width;
  const pieces = text
    .split(/(?<=\s)/)
    .flatMap((word) => (fitsWidth(word) ? [word] : Array.from(word)));
  const lines = [""];
  for (const piece of pieces) {
    if (lines.at(-1) && !fitsWidth((lines.at(-1) + piece).trimEnd())) lines.push("");
    lines[lines.length - 1] += piece;
  }
  return lines;
}

// Returns the object URL of a PNG.
async function exportPng(viewer, view, entries) {
  const [annotatedCanvas, zoom] = await viewer.renderCanvas(view);
  const { size, lineHeight, margin, minWidth } = LEGEND_STYLE;
  const canvas = createElement("canvas", { width: Math.max(annotatedCanvas.width, minWidth) });
  const context = canvas.getContext("2d");
  const font = (context.font = `${size}px system-ui, sans-serif`);
  const lines = entries.flatMap(([text, swatchColour]) =>
    wrapText(context, text, canvas.width / zoom - 2 * margin - lineHeight).map((piece, i) => [
      piece,
      i ? "white" : swatchColour,
    ]),
  );
  // This resets the context.
  canvas.height = annotatedCanvas.height + zoom * (lines.length * lineHeight + 2 * margin);
  Object.assign(context, { font, fillStyle: "white", textBaseline: "top" });
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.drawImage(annotatedCanvas, 0, 0);
  context.setTransform(zoom, 0, 0, zoom, zoom * margin, annotatedCanvas.height + zoom * margin);
  lines.forEach(([text, swatchColour], index) => {
    context.fillStyle = swatchColour;
    context.fillRect(0, index * lineHeight + 2, size, size);
    context.fillStyle = "black";
    context.fillText(text, lineHeight, index * lineHeight + 3);
  });
  return URL.createObjectURL(await new Promise((resolve) => canvas.toBlob(resolve)));
}
