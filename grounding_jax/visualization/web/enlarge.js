// Lightbox: a thumbnail is a button that opens its image in a dialog as large as the window allows.

// `zoomedViews` are additional images, each a { photo, size, marks }. Returns a function that
// replaces the marks.
function makeEnlargeable(button, { photo: source, size, ...view }, title, zoomedViews = []) {
  const viewer = new ImageViewer(button).loadImage(source, size);
  viewer.renderView(view);
  button.onclick = () => {
    const createViewerElement = (imageView) => {
      const container = createElement("div", { className: "picture" });
      new ImageViewer(container).loadImage(imageView.photo, imageView.size).renderView(imageView);
      return container;
    };
    const closeButton = createElement("button", { onclick: () => dialog.close() }, "Close");
    const dialog = createElement(
      "dialog",
      { ariaLabel: "The picture, enlarged", onclose: () => dialog.remove() },
      createElement("div", { className: "row" }, closeButton, createElement("bdi", {}, title)),
      createElement(
        "div",
        { className: "close-ups", hidden: !zoomedViews.length },
        ...zoomedViews.map(createViewerElement),
      ),
      createViewerElement({ photo: source, size, ...viewer.view }),
    );
    document.body.append(dialog);
    dialog.showModal();
  };
  return (marks) => viewer.renderView({ ...view, marks });
}
