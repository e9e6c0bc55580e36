// Renders predictions: the text with highlighted phrases, their boxes, and a table of them.
// A phrase is { span, label, found, others }: `found` has its predictions, `others` the next best.

const NOT_FOUND_STRENGTH = 0.15; // The highlight strength of a phrase with no box.
const ALTERNATIVE_STRENGTH = 0.3; // The box strength of a runner-up or a best guess.
const MAX_LABEL_LENGTH = 32; // In characters. The table shows the whole phrase.

const createResultElements = () => ({
  viewer: new ImageViewer(getElement("picture")),
  sentence: getElement("sentence"),
  tables: getElement("tables"),
});

function truncateLabel(text) {
  const characters = Array.from(text);
  return characters.length > MAX_LABEL_LENGTH
    ? `${characters.slice(0, MAX_LABEL_LENGTH - 1).join("")}…`
    : text;
}

// Identifies a box in the image and in the table. With several phrases, it starts with its phrase's
// number.
function formatBoxNumber(phrases, phraseIndex, index) {
  if (phrases.length === 1) return `${index + 1}`;
  return `${phraseIndex + 1}${phrases[phraseIndex].found.length > 1 ? `.${index + 1}` : ""}`;
}

const buildMark = ({ box, score, polygon }, name, colourIndex, shortLabel, strength) => [
  box,
  `${name} ${score.toFixed(2)}`,
  colourIndex,
  shortLabel,
  strength,
  polygon,
];

function buildPhraseMarks(phrases, phraseIndex, showsBestGuess) {
  const { label, found: predictions, others: alternatives } = phrases[phraseIndex];
  const name = isolateBidiText(truncateLabel(label));
  const guesses = showsBestGuess && !predictions.length ? alternatives.slice(0, 1) : [];
  return [
    ...predictions.map((prediction, index) => {
      const number = formatBoxNumber(phrases, phraseIndex, index);
      return buildMark(prediction, `${number}: ${name}`, phraseIndex, number, 1);
    }),
    ...guesses.map((prediction) =>
      buildMark(prediction, `best guess: ${name}`, phraseIndex, "guess", ALTERNATIVE_STRENGTH),
    ),
  ];
}

// With `showsBestGuess`, a phrase with no prediction shows its top box, dashed. `extraMarks` are
// drawn too, and `createActionButton` creates a button for a prediction. Returns the full view.
function renderPredictions({ viewer, sentence, tables }, text, phrases, options = {}) {
  const { showsBestGuess = false, extraMarks = [], createActionButton } = options;
  const fullView = {
    marks: [
      ...extraMarks,
      ...phrases.flatMap((_, i) => buildPhraseMarks(phrases, i, showsBestGuess)),
    ],
  };

  // Updates only the image, so that the layout does not shift during a touch.
  function showPhrase({ found: predictions, others: alternatives }, phraseIndex) {
    const alternativeMarks = (predictions.length ? alternatives : []).map((alternative) =>
      buildMark(
        alternative,
        "runner-up",
        phraseIndex,
        alternative.score.toFixed(2),
        ALTERNATIVE_STRENGTH,
      ),
    );
    viewer.renderView({
      marks: [...buildPhraseMarks(phrases, phraseIndex, showsBestGuess), ...alternativeMarks],
      spotlight: true,
    });
  }

  const highlights = phrases.map(({ span, found: predictions }, phraseIndex) => [
    span,
    predictions.length ? 1 : NOT_FOUND_STRENGTH,
    phraseIndex,
    "",
    phrases.length > 1 && phraseIndex + 1,
  ]);
  renderHighlightedText(sentence, text, highlights).forEach((mark, phraseIndex) => {
    mark.tabIndex = 0;
    mark.onmouseenter = mark.onfocus = () => showPhrase(phrases[phraseIndex], phraseIndex);
    mark.onmouseleave = mark.onblur = () => viewer.renderView(fullView);
  });
  viewer.renderView(fullView);
  tables.replaceChildren(buildPredictionTable(phrases, showsBestGuess, createActionButton));
  return fullView;
}

function buildPredictionTable(phrases, showsBestGuess, createActionButton) {
  const createMutedText = (...children) =>
    createElement("span", { className: "quiet" }, ...children);
  const formatBox = ({ box }) => box.map(Math.round).join(", ");
  const createRow = (name, score) =>
    createElement(
      "tr",
      {},
      createElement("th", { scope: "row" }, ...name),
      createElement("td", {}, score),
    );
  const rows = phrases.flatMap(
    ({ label, found: predictions, others: alternatives }, phraseIndex) => {
      if (!predictions.length) {
        const guesses = alternatives
          .slice(0, showsBestGuess ? 1 : 0)
          .map((guess) =>
            createMutedText(`best guess, at ${guess.score.toFixed(2)}: ${formatBox(guess)}`),
          );
        return [createRow([isolateBidiText(label), ...guesses], "not found")];
      }
      const alternativeScores = alternatives.map(({ score }) => score.toFixed(2)).join(", ");
      return predictions.map((prediction, index) => {
        const badge = createElement(
          "b",
          { className: "key" },
          formatBoxNumber(phrases, phraseIndex, index),
        );
        badge.style.background = getColour(phraseIndex);
        const actionElements = createActionButton ? [" ", createActionButton(prediction)] : [];
        const alternativeElements =
          alternativeScores && index === predictions.length - 1
            ? [createMutedText(`next best: ${alternativeScores}`)]
            : [];
        return createRow(
          [
            badge,
            isolateBidiText(label),
            createMutedText(formatBox(prediction), ...actionElements),
            ...alternativeElements,
          ],
          prediction.score.toFixed(2),
        );
      });
    },
  );
  const caption = "Scores, and boxes as x1, y1, x2, y2";
  const hidden = !phrases.some(({ found: predictions }) => predictions.length);
  return createElement("table", {}, createElement("caption", { hidden }, caption), ...rows);
}
