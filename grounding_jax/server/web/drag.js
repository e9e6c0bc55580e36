// Box drawing: the user drags a box on the image with a mouse, a pen or touch.

// In screen pixels, per side. A shorter drag is a click, a swipe or an accident.
const MIN_DRAG_SIZE = 6;
const MIN_TOUCH_DRAG_SIZE = 14;
const LONG_PRESS_MS = 300; // A touch that stays still this long draws instead of scrolling.

const buildExampleMark = (box, index) => [box, `example ${index + 1}`, -1, `E${index + 1}`, 1];

// Calls `onBoxDrawn` with each box, in the image's pixel coordinates.
function enableBoxDrawing(viewer, onBoxDrawn) {
  const { container } = viewer;
  let start = null,
    longPressTimer;

  function getImagePoint({ clientX, clientY }) {
    const { left, top, width, height } = container.getBoundingClientRect();
    const fractions = [(clientX - left) / width, (clientY - top) / height];
    return fractions.map((fraction, axis) => Math.round(clamp(fraction, 0, 1) * viewer.size[axis]));
  }

  function getDraggedBox(event) {
    const [[x1, y1], [x2, y2]] = [start, getImagePoint(event)];
    return [Math.min(x1, x2), Math.min(y1, y2), Math.max(x1, x2), Math.max(y1, y2)];
  }

  container.onpointerdown = (event) => {
    if (event.button || !event.isPrimary) return;
    start = getImagePoint(event);
    container.setPointerCapture(event.pointerId);
    if (event.pointerType !== "mouse")
      longPressTimer = setTimeout(() => container.classList.add("drawing"), LONG_PRESS_MS);
  };
  // The browser cancels the pointer when it starts to scroll, which this prevents after a long press.
  const preventDefaultWhileDrawing = (event) =>
    container.classList.contains("drawing") && event.cancelable && event.preventDefault();
  for (const type of ["touchmove", "contextmenu"])
    container.addEventListener(type, preventDefaultWhileDrawing, { passive: false });
  container.onpointermove = (event) => {
    if (!start || !event.isPrimary) return;
    // A response may have arrived since the last move.
    const view = viewer.view.baseView || viewer.view;
    viewer.renderView({
      marks: [...view.marks, [getDraggedBox(event), "", -1, "", 1]],
      baseView: view,
    });
  };
  container.onpointerup = container.onpointercancel = (event) => {
    if (!start || !event.isPrimary) return;
    const box = getDraggedBox(event),
      minScreenSize = event.pointerType === "touch" ? MIN_TOUCH_DRAG_SIZE : MIN_DRAG_SIZE,
      minSize = (minScreenSize * viewer.size[0]) / container.clientWidth;
    start = null;
    clearTimeout(longPressTimer);
    container.classList.remove("drawing");
    viewer.renderView(viewer.view.baseView || viewer.view);
    if (event.type === "pointerup" && Math.min(box[2] - box[0], box[3] - box[1]) >= minSize)
      onBoxDrawn(box);
  };
}
