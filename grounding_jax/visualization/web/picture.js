// Draws boxes, masks, arrows and labels as an SVG overlay on an image, for pages and PNG export.

const MIN_SOLID_STRENGTH = 0.5; // A box of lower strength is dashed.
// In screen pixels. A narrower box is outlined outside, to keep the object visible.
const SMALL_BOX_SIZE = 24;
const EXPORT_REFERENCE_SIZE = 800; // In pixels. Labels scale up with a larger exported image.
let maskCount = 0; // Gives each SVG mask an id that is unique in the page.

function createSvgElement(tagName, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tagName);
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  element.append(...children);
  return element;
}

const createRectangle = ([x1, y1, x2, y2], attributes) =>
  createSvgElement("rect", { x: x1, y: y1, width: x2 - x1, height: y2 - y1, ...attributes });

// A mark is [box, label, colourIndex, shortLabel, strength, polygon]. An arrow is [line, strength].
class ImageViewer {
  constructor(container) {
    this.container = container;
    this.image = createElement("img", { alt: "The photo", hidden: true });
    this.view = { marks: [] };
    this.size = [1, 1];
    container.append(this.image, createSvgElement("svg", {}));
    new ResizeObserver(() => this.renderView(this.view)).observe(container);
  }

  loadImage(source, size) {
    if (source) Object.assign(this.image, { src: source, hidden: false });
    this.size = size;
    this.container.style.setProperty("--aspect", size[0] / size[1]);
    return this;
  }

  // The layout is in screen pixels, so that labels keep their size on a phone.
  renderView(view) {
    this.view = view;
    const viewportSize = [this.container.clientWidth, this.container.clientHeight];
    this.container.lastChild.replaceWith(buildOverlay(view, this.size, viewportSize));
  }

  // Returns a canvas of the image with `view` drawn on it, and the scale factor of its labels.
  async renderCanvas(view) {
    await this.image.decode();
    const { naturalWidth: width, naturalHeight: height } = this.image;
    const zoom = Math.max(1, Math.max(width, height) / EXPORT_REFERENCE_SIZE);
    const svg = buildOverlay(view, this.size, [width / zoom, height / zoom]);
    svg.setAttribute("width", width);
    svg.setAttribute("height", height);
    const source = encodeURIComponent(new XMLSerializer().serializeToString(svg));
    const overlay = createElement("img", { src: `data:image/svg+xml,${source}` });
    await overlay.decode();
    const canvas = createElement("canvas", { width, height });
    for (const layer of [this.image, overlay]) canvas.getContext("2d").drawImage(layer, 0, 0);
    return [canvas, zoom];
  }
}

function buildOverlay({ marks, arrows = [], spotlight = false }, size, viewportSize) {
  const scalePoints = (points) =>
    points.map((value, i) => (value * viewportSize[i % 2]) / size[i % 2]);
  const boxes = marks.map(([box, label, colourIndex, shortLabel, strength, polygon = []]) => ({
    box: scalePoints(box),
    label,
    colourIndex,
    shortLabel,
    strength,
    polygon: scalePoints(polygon.flat()),
  }));
  const labels = layOutLabels(boxes, viewportSize);
  return createSvgElement(
    "svg",
    { viewBox: `0 0 ${viewportSize.join(" ")}`, "aria-hidden": true },
    ...(spotlight ? buildSpotlight(boxes, viewportSize) : []),
    ...boxes.filter(({ polygon }) => polygon.length).map(buildMaskPolygon),
    ...boxes.flatMap(buildBoxOutline),
    ...arrows.flatMap(([line, strength]) => buildArrow(scalePoints(line), strength)),
    ...labels.filter(({ isOffset }) => isOffset).map(buildLeaderLine),
    ...labels.map(buildLabel),
  );
}

function buildSpotlight(marks, viewportSize) {
  const [fullBox, id] = [[0, 0, ...viewportSize], `dim${maskCount++}`];
  const holes = marks.map(({ box, strength }) => createRectangle(box, { opacity: strength }));
  return [
    createSvgElement("mask", { id }, createRectangle(fullBox, { fill: "white" }), ...holes),
    createRectangle(fullBox, { opacity: 0.45, mask: `url(#${id})` }),
  ];
}

function buildMaskPolygon({ polygon, colourIndex }) {
  const style = {
    fill: getColour(colourIndex),
    opacity: 0.45,
    "fill-rule": "evenodd",
    class: "mask",
  };
  return createSvgElement("polygon", { points: polygon.join(" "), ...style });
}

// Draws the outline over a wider black one, so that it is visible on any background.
function buildBoxOutline({ box: [x1, y1, x2, y2], colourIndex, strength }) {
  const width = 1.5 + 1.5 * strength;
  const outset = Math.min(x2 - x1, y2 - y1) < SMALL_BOX_SIZE ? width / 2 + 1 : 0;
  const box = [x1 - outset, y1 - outset, x2 + outset, y2 + outset];
  const dashes = strength >= MIN_SOLID_STRENGTH ? "none" : outset ? "4 2" : "7 4";
  const style = { fill: "none", "stroke-dasharray": dashes };
  return [
    createRectangle(box, { ...style, stroke: "#0009", "stroke-width": width + 2 }),
    createRectangle(box, {
      ...style,
      stroke: getColour(colourIndex),
      "stroke-width": width,
      class: "box",
    }),
  ];
}

function buildArrow([x1, y1, x2, y2], strength) {
  const width = 1 + 3 * strength;
  const reverseAngle = Math.atan2(y1 - y2, x1 - x2);
  const buildHeadSegment = (angle) =>
    `M${x2} ${y2} l${12 * Math.cos(reverseAngle + angle)} ${12 * Math.sin(reverseAngle + angle)}`;
  const pathData = `M${x1} ${y1} L${x2} ${y2} ${buildHeadSegment(0.5)} ${buildHeadSegment(-0.5)}`;
  const style = { d: pathData, "stroke-linecap": "round", opacity: 0.5 + 0.5 * strength };
  return [
    createSvgElement("path", { ...style, stroke: "black", "stroke-width": width + 2.5 }),
    createSvgElement("path", { ...style, stroke: "white", "stroke-width": width, class: "arrow" }),
  ];
}

// Connects an offset label to the nearest point of its box.
function buildLeaderLine({ labelBox, mark: { box, colourIndex } }) {
  const [x1, y1] = [(labelBox[0] + labelBox[2]) / 2, (labelBox[1] + labelBox[3]) / 2];
  const [x2, y2] = [clamp(x1, box[0], box[2]), clamp(y1, box[1], box[3])];
  return createSvgElement("line", {
    x1,
    y1,
    x2,
    y2,
    stroke: getColour(colourIndex),
    "stroke-width": 2,
    class: "leader",
  });
}

function buildLabel({ labelBox, text, mark }) {
  const textElement = createSvgElement(
    "text",
    { x: labelBox[0] + LABEL_STYLE.margin, y: labelBox[3] - 5 },
    text,
  );
  textElement.style.font = LABEL_STYLE.font;
  return createSvgElement(
    "g",
    { class: "tag" },
    createRectangle(labelBox, { fill: getColour(mark.colourIndex) }),
    textElement,
  );
}
