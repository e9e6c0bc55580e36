// The gallery of the detection report. A card draws only the errors that pass the filters.

const figures = [...document.querySelectorAll("figure")];
const markSetters = data.cards.map((card, index) =>
  makeEnlargeable(figures[index].firstElementChild, { ...card, marks: [] }, card.name),
);

enableFilters(figures, (isSelected) => {
  const visibleErrors = data.cards.map(({ errors }) => errors.filter(isSelected));
  visibleErrors.forEach((errors, index) => {
    figures[index].hidden = !errors.length;
    markSetters[index](errors.map(({ mark }) => mark));
    figures[index].querySelector("figcaption span").textContent = data.error_types
      .map((errorType) => [errorType, errors.filter(({ kind }) => kind === errorType).length])
      .filter(([, count]) => count)
      .map(([errorType, count]) => `${errorType}\u00a0${count}`)
      .join(", ");
  });
  const sortedIndices = [...figures.keys()].sort(
    (first, second) => visibleErrors[second].length - visibleErrors[first].length,
  );
  document.querySelector(".cards").append(...sortedIndices.map((index) => figures[index]));
});
