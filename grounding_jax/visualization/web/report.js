// The gallery of the phrase report, with one error on each card.

const figures = [...document.querySelectorAll("figure")];
data.cards.forEach((card, index) => {
  const [button, caption] = figures[index].children;
  makeEnlargeable(button, card, caption.firstElementChild.textContent, card.close_ups);
});

enableFilters(figures, (isSelected) =>
  data.cards.forEach((card, index) => {
    figures[index].hidden = !isSelected(card);
  }),
);
