// Label placement: positions each box's label so that it occludes no other label and no small box.

const LABEL_STYLE = { height: 18, margin: 4, font: "600 13px system-ui, sans-serif" };
const MAX_LABEL_COVERAGE = 0.15; // Above this fraction of the image, short labels are used.
const OCCLUSION_THRESHOLD = 0.15; // A label occludes a box if it covers more than this fraction.
const LABEL_OFFSET_COST = 0.05; // Per offset step from the box. Fully occluding a box costs 1.
const MAX_LABEL_OFFSET = 4; // In offset steps, each of one label height.

const clamp = (value, low, high) => Math.max(low, Math.min(value, high));
const computeIntersection = (a, b) =>
  Math.max(0, Math.min(a[2], b[2]) - Math.max(a[0], b[0])) *
  Math.max(0, Math.min(a[3], b[3]) - Math.max(a[1], b[1]));
const sumValues = (values) => values.reduce((sum, value) => sum + value, 0);
const measurementContext = Object.assign(createElement("canvas").getContext("2d"), {
  font: LABEL_STYLE.font,
});

// Returns the positioned full labels if they all fit, and otherwise the short labels.
function layOutLabels(marks, viewportSize) {
  const labels = positionLabels(marks, "label", viewportSize);
  const coverage =
    sumValues(labels.map(({ labelBox }) => computeIntersection(labelBox, labelBox))) /
    (viewportSize[0] * viewportSize[1]);
  const hasConflicts = labels.some(
    ({ labelBox, isOccluding }) => isOccluding || labelBox[2] > viewportSize[0] + 1,
  );
  return hasConflicts || (labels.length > 2 && coverage > MAX_LABEL_COVERAGE)
    ? positionLabels(marks, "shortLabel", viewportSize)
    : labels;
}

function positionLabels(marks, labelField, viewportSize) {
  const placedLabels = [];
  for (const mark of marks.filter((candidate) => candidate[labelField])) {
    const [width, height] = [
      measurementContext.measureText(mark[labelField]).width + 2 * LABEL_STYLE.margin,
      LABEL_STYLE.height,
    ];
    const candidates = listLabelPositions(mark.box, width, height).map(([x, y, offset]) => {
      const [left, top] = [
        clamp(x, 0, viewportSize[0] - width),
        clamp(y, 0, viewportSize[1] - height),
      ];
      const labelBox = [left, top, left + width, top + height];
      const coverage =
        sumValues(placedLabels.map((other) => computeIntersection(labelBox, other.labelBox))) /
        (width * height);
      const occlusions = marks.map(
        ({ box }) =>
          computeIntersection(labelBox, box) / Math.max(1, computeIntersection(box, box)),
      );
      // Any overlap with another label costs more than the largest offset.
      const overlapCost =
        coverage > 1e-3 ? coverage + LABEL_OFFSET_COST * (MAX_LABEL_OFFSET + 1) : 0;
      const occlusionCost =
        overlapCost + sumValues(occlusions.filter((fraction) => fraction > OCCLUSION_THRESHOLD));
      return {
        labelBox,
        cost: occlusionCost + LABEL_OFFSET_COST * offset,
        isOccluding: occlusionCost > 0,
        isOffset: offset > 0,
      };
    });
    const best = candidates.reduce((cheapest, next) =>
      next.cost < cheapest.cost ? next : cheapest,
    );
    placedLabels.push({ ...best, mark, text: mark[labelField] });
  }
  return placedLabels;
}

// Returns the candidate top-left corners of a label, each as [x, y, offset].
function listLabelPositions([x1, y1, x2, y2], width, height) {
  return Array.from({ length: MAX_LABEL_OFFSET + 1 }, (_, offset) => {
    const gap = offset * height;
    const rows = offset ? [y1 - height - gap, y2 + gap] : [y1 - height, y1, y2, y2 - height];
    return [
      ...rows.flatMap((y) => [x1, x2 - width].map((x) => [x, y, offset])),
      ...[x2 + gap, x1 - width - gap].flatMap((x) => [y1, y2 - height].map((y) => [x, y, offset])),
    ];
  }).flat();
}
