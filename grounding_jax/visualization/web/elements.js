// DOM helpers: elements, highlighted text and tables. User text is inserted only as text nodes.

const getElement = (id) => document.getElementById(id);
const data = JSON.parse(getElement("data").textContent);
const getColour = (colourIndex) =>
  colourIndex < 0 ? "#ffffff" : data.colours[colourIndex % data.colours.length];

// Wraps `text` in Unicode bidi isolates, so that its direction is independent of its context.
const isolateBidiText = (text) => `\u2068${text}\u2069`;

function createElement(tagName, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tagName), properties);
  element.append(...children);
  return element;
}

function getTranslucentColour(colourIndex, strength) {
  const opacity = Math.round(255 * Math.min(strength, 1));
  return getColour(colourIndex) + opacity.toString(16).padStart(2, "0");
}

// Renders `text` with highlighted spans, and returns their elements. Offsets count code points.
function renderHighlightedText(container, text, highlights) {
  const characters = Array.from(text);
  let position = 0;
  container.replaceChildren();
  const markElements = highlights.map(([[start, end], strength, colourIndex, weight, number]) => {
    const mark = createElement("mark", {}, characters.slice(start, end).join(""));
    mark.style.background = getTranslucentColour(colourIndex, strength);
    if (weight) mark.dataset.weight = weight;
    if (number) mark.dataset.number = number;
    container.append(characters.slice(position, start).join(""), mark);
    position = end;
    return mark;
  });
  container.append(characters.slice(position).join(""));
  return markElements;
}

function buildBarTable([heading, rows, fullScale]) {
  const tableRows = rows.map(([label, value]) => {
    const barFill = createElement("i", { className: value < 0 ? "negative" : "" });
    barFill.style.width = `${100 * Math.min(Math.abs(value) / fullScale, 1)}%`;
    const valueText = value.toFixed(2).replace("-0.00", "0.00");
    const cells = [valueText, createElement("span", { className: "bar" }, barFill)];
    const header = createElement("th", { scope: "row" }, label);
    return createElement("tr", {}, header, ...cells.map((cell) => createElement("td", {}, cell)));
  });
  return createElement(
    "table",
    { hidden: !rows.length },
    createElement("caption", {}, heading),
    ...tableRows,
  );
}
