// The filters of an error gallery. They are stored in the URL hash, so Back and Reload preserve them.

// Calls `onChange` with a predicate on an error's { kind, categories }. It must hide the `figures`
// that have no such error.
function enableFilters(figures, onChange) {
  if (!figures.length) return;
  const errorTypeInputs = [...document.querySelectorAll("#filters input")];

  // Updates the controls and the cards from the URL hash.
  function applyFilters() {
    const parameters = new URLSearchParams(location.hash.slice(1));
    const isListed = [...getElement("category").options].some(
      ({ value }) => value === parameters.get("category"),
    );
    const category = isListed ? parameters.get("category") : "";
    const hiddenTypes = parameters.getAll("hide");
    getElement("category").value = category;
    for (const input of errorTypeInputs) input.checked = !hiddenTypes.includes(input.value);
    onChange(
      ({ kind: errorType, categories }) =>
        !hiddenTypes.includes(errorType) && (!category || categories.includes(Number(category))),
    );
    const visibleCount = figures.filter((figure) => !figure.hidden).length;
    getElement("count").textContent = `${visibleCount} of ${figures.length} shown`;
  }

  function updateFilterHash(category) {
    const hiddenParameters = errorTypeInputs
      .filter(({ checked }) => !checked)
      .map(({ value }) => ["hide", value]);
    location.hash = new URLSearchParams([["category", category], ...hiddenParameters]);
    applyFilters();
  }

  for (const button of document.querySelectorAll("[data-category]")) {
    button.onclick = () => {
      updateFilterHash(button.dataset.category);
      getElement("misses").focus({ preventScroll: true });
      getElement("misses").scrollIntoView();
    };
  }
  getElement("filters").onchange = () => updateFilterHash(getElement("category").value);
  window.onhashchange = window.onpageshow = applyFilters;
  applyFilters();
}
