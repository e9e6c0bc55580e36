// The explanation page: the narrative panels, followed by the tabs of attention weights.

data.story.forEach((panel, index) => {
  const item = getElement("story").children[index];
  renderHighlightedText(item.querySelector(".sentence"), data.text, panel.lit);
  makeEnlargeable(
    item.lastElementChild,
    { photo: data.photo, size: data.size, ...panel },
    panel.title,
  );
});

const resultElements = createResultElements();
const tabs = [...document.querySelectorAll("[role=tab]")];
resultElements.viewer.loadImage(data.photo, data.size);

function selectTab(index) {
  tabs.forEach((tab, i) => {
    tab.setAttribute("aria-selected", i === index);
    tab.tabIndex = i === index ? 0 : -1;
  });
  const panel = data.weights[index];
  getElement("summary").textContent = panel ? panel.summary : "";
  getElement("note").textContent = panel
    ? panel.note
    : "Choose a phrase to see its runners-up in the picture.";
  if (!panel)
    return renderPredictions(resultElements, data.text, data.phrases, { showsBestGuess: true });
  renderHighlightedText(resultElements.sentence, data.text, panel.lit);
  resultElements.viewer.renderView(panel);
  resultElements.tables.replaceChildren(...panel.tables.map(buildBarTable));
}

tabs.forEach((tab, index) => {
  tab.onclick = () => selectTab(index);
  tab.onkeydown = (event) => {
    const lastIndex = tabs.length - 1;
    const nextIndex = {
      ArrowLeft: index + lastIndex,
      ArrowRight: index + 1,
      Home: 0,
      End: lastIndex,
    }[event.key];
    if (nextIndex === undefined) return;
    event.preventDefault();
    tabs[nextIndex % tabs.length].focus();
    selectTab(nextIndex % tabs.length);
  };
});
selectTab(0);
